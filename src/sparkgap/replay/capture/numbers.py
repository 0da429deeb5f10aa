"""Python numbers that change from step to step, as inputs of a program."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from sparkgap.core.trees import tensors_in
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
    *("fill_", "masked_fill", "masked_fill_", operator.eq, operator.ne),
    *(getattr(operator, name) for name in ("iadd", "isub", "imul", "itruediv")),
}
_SCALED = ("add", "sub", "addcmul", "addcdiv")
_FACTORS = {"alpha", "value"}
"""The arguments of those that have to be numbers."""
_FOR_EACH = "_foreach_"


def takes_tensor_for_number(node: fx.Node) -> bool:
    operands = [example(source) for source in node.all_input_nodes]
    if any(tensor.dtype in (torch.float64, torch.complex128) for tensor in tensors_in((operands, example(node)))):
        return False
    if node.target is operator.setitem:
        subscripts: list[fx.Node] = []
        fx.map_arg(node.args[1], subscripts.append)
        return not any(isinstance(example(each), SYMBOLS) for each in subscripts)
    if name := _rewritten(node):
        # Nothing casts the results of a list back, and a tensor of factors would be taken for one factor.
        is_odd = any(not tensor.dim() or tensor.is_cpu for tensor in tensors_in(operands))
        return not (name.startswith(_FOR_EACH) and is_odd)
    if node.target in MAKES_TENSOR:
        number = node.args[0] if node.args else None
        is_number = isinstance(number, fx.Node) and isinstance(example(number), SYMBOLS)
        return is_number and not example(node).requires_grad
    # torch.clamp takes two numbers or two tensors, and `alpha` must be a number.
    mixes_kinds = any(isinstance(value, int | float) for value in (*node.args, *node.kwargs.values()))
    return node.target in _TAKES_TENSOR_FOR_NUMBER and "alpha" not in node.kwargs and not mixes_kinds


def adapt(copy: fx.Node) -> None:
    """Finish the copy of a node that `takes_tensor_for_number`, which has been given such tensors."""
    if copy.target is operator.setitem:
        copy.target = _assign
    elif name := _rewritten(copy):
        function = _for_each if name.startswith(_FOR_EACH) else _scaled
        copy.op, copy.target, copy.args = "call_function", function, (name.removeprefix(_FOR_EACH), *copy.args)


def as_vector(*floats: float) -> Tensor:
    return torch.from_numpy(np.array(floats, dtype=np.float32))


def as_tensor(number: float) -> Tensor:
    return torch.tensor(number, dtype=torch.int64 if isinstance(number, int) else torch.float32, device="cpu")


def _rewritten(node: fx.Node) -> str | None:
    """The name of an operation that takes tensors for its numbers only in another form."""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    if node.op != "call_method" and getattr(torch, name, None) is not node.target:
        return None
    family = name.removeprefix(_FOR_EACH).rstrip("_")
    if not node.args or node.kwargs.keys() - _FACTORS:
        return None
    if name.startswith(_FOR_EACH):
        return name if family in (*_ARITHMETIC, *_SCALED) else None
    return name if family in _SCALED and node.kwargs else None


def _assign(tensor: Tensor, index: Any, value: Any) -> None:
    tensor[index] = value.to(tensor.dtype) if isinstance(value, Tensor) else value


def _scaled(name: str, subject: Tensor, *operands: Any, **factor: Any) -> Tensor:
    given, factors = list(operands[:2]), [*operands[2:], *factor.values()]
    if factors:
        given[0] = given[0] * factors[0]
    return getattr(subject, name)(*given)


def _for_each(name: str, subjects: Sequence[Tensor], *operands: Any, **factor: Any) -> list[Tensor]:
    columns = [each if isinstance(each, list | tuple) else [each] * len(subjects) for each in operands]
    return [_scaled(name, *row, **factor) for row in zip(subjects, *columns, strict=True)]
