"""Maxima, minima and their positions, with the CPU's treatment of NaN, infinities and ties."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
Stock = Callable[..., Any]


def _clamp(stock: Stock, x: Tensor, low: float | None = None, high: float | None = None) -> Tensor:
    """For a missing bound torch_xla takes the largest finite number, and so hides an infinity."""
    if x.is_floating_point():
        low, high = -math.inf if low is None else low, math.inf if high is None else high
    return stock(x, low, high)


def _extremum(neutral: float, stock: Stock, x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Tensor:
    """torch_xla's starts from a finite number, which it returns for nothing but infinities."""
    dim = list(dim or range(x.dim()))
    result = stock(x, dim, keepdim)
    if not x.is_floating_point() or not x.dim():
        return result
    return result.masked_fill((x == neutral).to(torch.int8).amin(dim, keepdim) == 1, neutral)


def _both(_: Stock, x: Tensor, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """torch_xla leaves it to the host."""
    dims = [] if dim is None else [dim]
    return x.amin(dims, keepdim), x.amax(dims, keepdim)


def _position(stock: Stock, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """On the CPU the first NaN wins. torch_xla's passes over it."""
    found = stock(x, dim, keepdim)
    if not x.is_floating_point() or not x.dim():
        return found
    is_nan = x.isnan()
    first = is_nan.to(torch.int8).argmax(dim, keepdim)
    return torch.where(is_nan.any() if dim is None else is_nan.any(dim, keepdim), first, found)


def _with_position(values: Stock, positions: Stock, _: Stock, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    return values(x, [dim], keepdim), positions(x.to(torch.int8) if x.dtype == torch.bool else x, dim, keepdim)


def _max_pool(with_indices: Stock, stock: Stock, x: Tensor, *options: Any) -> Tensor:
    """torch_xla's gradient ignores `dilation`. Its variant with indices knows to use the host."""
    return with_indices(x, *options)[0] if _is_dilated(options) else stock(x, *options)


def _is_dilated(options: Sequence[Any]) -> bool:
    return len(options) > 3 and set(options[3]) != {1}


def _pooled(rank: int, stock: Stock, x: Tensor, *options: Any) -> Any:
    """torch_xla's search for the indices misses NaN, -inf and some ties. Indices that go unused cost nothing."""
    values, indices = stock(x, *options)
    if _is_dilated(options):
        return values, indices
    given: list[list[int]] = [*options, [], []]
    kernel, stride, padding = (each * rank if len(each) == 1 else each for each in given[:3])
    return values, _indices(x, values.shape[-rank:], kernel, stride or kernel, padding or [0] * rank)


def _adaptively_pooled(stock: Stock, x: Tensor, size: Sequence[int]) -> Any:
    kernel, rests = zip(*map(divmod, x.shape[-2:], size), strict=True)
    return stock(x, size) if any(rests) else aten.max_pool2d_with_indices(x, kernel)


def _indices(x: Tensor, size: Sequence[int], *axes: Sequence[int]) -> Tensor:
    rank, table = len(size), torch.zeros((), dtype=torch.int64, device=x.device)
    for axis, (length, count, kernel, stride, padding) in enumerate(zip(x.shape[-rank:], size, *axes, strict=True)):
        starts = torch.arange(count, device="cpu")[:, None] * stride - padding
        # A place in the padding stands for the nearest element, which is in the window anyway.
        places = (starts + torch.arange(kernel, device="cpu")).clamp(0, length - 1)
        shape = [1] * 2 * rank
        shape[axis], shape[rank + axis] = count, kernel
        table = table * length + places.reshape(shape).to(x.device)
    batch, table = x.shape[:-rank], torch.view_copy(table, [-1])
    windows = torch.view_copy(x, [*batch, -1]).index_select(-1, table)
    shape = [*batch, *size, len(table) // math.prod(size)]
    chosen = torch.view_copy(windows, shape).argmax(-1, keepdim=True)
    places = torch.expand_copy(torch.view_copy(table, [*size, -1]), shape)
    return torch.view_copy(places.gather(-1, chosen), shape[:-1])


def _pooled_backward(stock: Stock, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    """torch_xla's finds the maxima again, and would pass over NaN."""
    return stock(grad, x.masked_fill(x.isnan(), math.inf), *options)


BELOW_AUTOGRAD: dict[str, Callable[..., Any]] = {
    "clamp": _clamp,
    "clamp_min": lambda _, x, low: x.clamp(low),
    "clamp_max": lambda _, x, high: x.clamp(None, high),
    "amax": partial(_extremum, -math.inf),
    "amin": partial(_extremum, math.inf),
    "aminmax": _both,
    "max": lambda _, x: x.amax(),
    "min": lambda _, x: x.amin(),
    **dict.fromkeys(("argmax", "argmin"), _position),
    "max.dim": partial(_with_position, aten.amax, aten.argmax),
    "min.dim": partial(_with_position, aten.amin, aten.argmin),
    **{f"max_pool{rank}d_with_indices": partial(_pooled, rank) for rank in (2, 3)},
    **{f"max_pool{rank}d_with_indices_backward": _pooled_backward for rank in (2, 3)},
    "adaptive_max_pool2d": _adaptively_pooled,
}
ABOVE_AUTOGRAD: dict[str, Callable[..., Any]] = {
    "max_pool2d": partial(_max_pool, aten.max_pool2d_with_indices),
    "max_pool3d": partial(_max_pool, aten.max_pool3d_with_indices),
}
