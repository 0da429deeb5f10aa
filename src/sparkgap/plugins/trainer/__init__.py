"""The front end for the Trainer."""
