"""Kernels that take the place of torch_xla's for the length of a run."""
