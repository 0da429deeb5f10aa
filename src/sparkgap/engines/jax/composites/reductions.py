"""Reductions whose derivatives in torch read a value, to look for a zero or a NaN. No program could hold those."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from jax import numpy as jnp
from torch import Tensor

from sparkgap.engines.jax import functions
from sparkgap.engines.jax.arrays import Array


def _is_learning(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled() and x.dim() > 0 and x.numel() > 0


def _one_of_all(find: Callable[[Tensor], Tensor], x: Tensor) -> Any:
    return _Shared.apply(find, x) if _is_learning(x) else NotImplemented


class _Shared(torch.autograd.Function):
    """All elements that equal the result share its gradient."""

    @staticmethod
    def forward(context: Any, find: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        result = find(x)
        context.save_for_backward(x, result)
        return result

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[None, Tensor]:
        x, result = context.saved_tensors
        is_equal = (x == result) | (x.isnan() & result.isnan())
        return None, torch.where(is_equal, grad / is_equal.sum(), 0)


def _multiplied(
    function: functions.Function, x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    dtype = dtype or x.dtype
    if not _is_learning(x) or not dtype.is_floating_point or not -x.dim() <= (dim or 0) < x.dim():
        return NotImplemented
    wide = x.to(dtype).to(torch.promote_types(dtype, torch.float32))
    return functions.differentiable(function, [wide], dim=dim, keepdim=keepdim)[0].to(dtype)


def _product(x: Array, dim: int | None, keepdim: bool) -> list[Array]:
    return [jnp.prod(x, dim, keepdims=keepdim)]


def _running_product(x: Array, dim: int, **_: Any) -> list[Array]:
    return [jnp.cumprod(x, dim)]


REPLACEMENTS = {
    **{name: partial(_one_of_all, getattr(torch, name)) for name in ("max", "min", "median")},
    **dict.fromkeys(("prod", "prod.dim_int"), partial(_multiplied, _product)),
    "cumprod": partial(_multiplied, _running_product),
}
