"""XLA devices through JAX. Tensors are plain torch tensors, whose operators are recorded and run as programs."""
