"""Operations of XLA that none of torch_xla's kernels gives."""

import operator

from torch_xla.core import xla_op_registry

quotient = xla_op_registry.register("quotient", operator.truediv)
"""Divide two integer tensors of one shape and dtype exactly, rounding towards zero."""
