"""Several hosts and ranks: how they start, agree, and divide batches and weights."""
