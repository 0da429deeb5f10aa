"""Every private name of torch_xla that sparkgap uses, by subject. The tests in tests/contracts pin their behaviour."""

from torch_xla import runtime

from sparkgap.engines.torch_xla.private import chips, graphs, lowering, spmd

__all__ = ["chips", "graphs", "lowering", "runtime", "spmd"]
