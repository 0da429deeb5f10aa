"""Tensors that stand for others in the autograd graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def of(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return _Aliases.apply(*tensors)


class _Aliases(torch.autograd.Function):
    """Tensors with the memory, versions and gradients of the given ones, which do not hold those as a view would."""

    @staticmethod
    def forward(context: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        aliases = tuple([tensor.detach() for tensor in tensors])
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*(a for a, t in zip(aliases, tensors, strict=True) if not t.requires_grad))
        return aliases

    @staticmethod
    def backward(context: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return grads


class _WithValues(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def with_values(tensor: Tensor, values: Tensor) -> Tensor:
    """`values`, whose gradient goes to `tensor`."""
    if not tensor.requires_grad:
        return values
    with torch.enable_grad():
        return _WithValues.apply(tensor, values)
