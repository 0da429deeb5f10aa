"""Python numbers that change from step to step, as inputs of a program."""

import operator

import torch
from torch import Tensor, fx

from sparkgap.replay.capture.dynamo import example

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
MAKES_TENSOR = (torch.tensor, torch.as_tensor, torch.scalar_tensor)

# Operations that give the same result for a Python number and for a 0-d tensor of it.
_ARITHMETIC = ("add", "sub", "mul", "div", "lerp", "clamp", "clamp_min", "clamp_max", "lt", "le", "gt", "ge")
_TAKES_TENSOR_FOR_NUMBER = {
    *_ARITHMETIC,
    *(f"{name}_" for name in _ARITHMETIC),
    *(getattr(torch, name) for name in _ARITHMETIC),
    *(getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "lt", "le", "gt", "ge")),
    *(getattr(operator, name) for name in ("iadd", "isub", "imul", "itruediv")),
}


def takes_tensor_for_number(node: fx.Node) -> bool:
    operands = [example(source) for source in node.all_input_nodes]
    tensors = [value for value in (*operands, example(node)) if isinstance(value, Tensor)]
    if any(tensor.dtype in (torch.float64, torch.complex128) for tensor in tensors):
        return False
    if node.target in MAKES_TENSOR:
        number = node.args[0] if node.args else None
        is_number = isinstance(number, fx.Node) and isinstance(example(number), SYMBOLS)
        return is_number and not example(node).requires_grad
    # torch.clamp takes two numbers or two tensors, and `alpha` must be a number.
    mixes_kinds = any(isinstance(value, int | float) for value in (*node.args, *node.kwargs.values()))
    return node.target in _TAKES_TENSOR_FOR_NUMBER and "alpha" not in node.kwargs and not mixes_kinds


def as_tensor(number: float) -> Tensor:
    return torch.tensor(number, dtype=torch.int64 if isinstance(number, int) else torch.float32, device="cpu")
