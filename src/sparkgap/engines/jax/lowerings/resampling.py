"""Resizing and adaptive averages. Along each dimension, a result is a weighted sum of a few neighbours.

The weights are read off the CPU's own kernel, so every mode and every rounding of a position is the CPU's.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jax import numpy as jnp

from sparkgap.core import torch_operators
from sparkgap.engines.jax.arrays import Array, torch_dtype
from sparkgap.engines.jax.lowerings.table import is_floating, lowering

_Resize = Callable[[torch.Tensor, list[int], int], torch.Tensor]
"""Takes an input on the host, the sizes of the result, and the one dimension that is being measured."""


class _Terms(NamedTuple):
    """A sparse matrix."""

    rows: np.ndarray[Any, Any]
    columns: np.ndarray[Any, Any]
    weights: np.ndarray[Any, Any]


def _measure(resize: _Resize, rank: int, dim: int, length: int, count: int, dtype: Any) -> _Terms:
    """Each channel of the probe is a comb, whose teeth are so far apart that a result sees one at most."""
    period = min(length, 8 * -(-length // count) + 8)
    # The other dimensions have two elements, as the CPU's antialiasing goes wrong with a width of one.
    given, wanted = ([size if each == dim else 2 for each in range(rank)] for size in (length, count))
    teeth = torch.from_numpy(np.arange(length) % period == np.arange(period)[:, None])
    teeth = teeth.view(1, period, length, *[1] * (rank - 1)).movedim(2, 2 + dim).expand(1, period, *given).contiguous()
    with torch.autocast("cpu", enabled=False):
        results = [
            resize(torch.where(teeth, value, 0.0).to(torch_dtype(dtype)), wanted, dim) for value in (1, torch.nan)
        ]
    weights, reached = (each.movedim(2 + dim, 2).reshape(period, count, -1)[..., 0].numpy() for each in results)
    combs, rows = np.nonzero(np.isnan(reached))
    nearest = np.round(((rows + 0.5) * length / count - combs) / period).astype(int)
    return _Terms(rows, combs + period * np.clip(nearest, 0, (length - 1 - combs) // period), weights[combs, rows])


def _multiply(terms: _Terms, count: int, x: Array, dim: int) -> Array:
    order = np.argsort(terms.rows, kind="stable")
    rows, columns, weights = (each[order] for each in terms)
    ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
    places, factors = np.full((count, ranks.max() + 1), -1, np.int32), np.zeros((count, ranks.max() + 1), x.dtype)
    places[rows, ranks], factors[rows, ranks] = columns, weights
    shape = (*places.shape, *[1] * (x.ndim - 1 - dim))
    taken = jnp.take(x, np.maximum(places, 0), dim, mode="clip") * factors.reshape(shape)
    return (taken if places.min() >= 0 else jnp.where(places.reshape(shape) >= 0, taken, 0)).sum(dim + 1)


def _resampled(resize: _Resize, rank: int, x: Array, shape: Any, is_backward: bool) -> Array:
    if not is_floating(x):
        raise NotImplementedError
    for index, dim in reversed(list(enumerate(range(x.ndim - rank, x.ndim)))):
        length, count = (shape[dim], x.shape[dim]) if is_backward else (x.shape[dim], shape[dim])
        terms = _measure(resize, rank, index, length, count, x.dtype)
        x = _multiply(_Terms(terms.columns, terms.rows, terms.weights) if is_backward else terms, shape[dim], x, dim)
    return x


def _upsampler(name: str, rank: int, options: tuple[Any, ...]) -> _Resize:
    def resize(x: torch.Tensor, sizes: list[int], dim: int) -> torch.Tensor:
        scales = [scale if index == dim else None for index, scale in enumerate(options[-rank:])]
        return torch_operators.named(name)(x, sizes, *options[:-rank], *scales)

    return resize


def _upsample(name: str, rank: int, shape: Any, x: Array, _: Any, *options: Any) -> Array:
    if "nearest" in name and not is_floating(x):
        x = x.astype(np.float32)  # Only bytes come this way, and stay exact.
    return _resampled(_upsampler(name, rank, options), rank, x, shape, False)


def _upsample_backward(name: str, rank: int, grad: Array, _: Any, shape: Any, *options: Any) -> Array:
    return _resampled(_upsampler(name, rank, options), rank, grad, shape, True)


def _average(x: torch.Tensor, sizes: list[int], dim: int) -> torch.Tensor:
    return torch_operators.named(f"_adaptive_avg_pool{len(sizes)}d")(x, sizes)


def _blocks(rank: int, large: Any, small: Any) -> list[int] | None:
    """The shape in which each window is a block, if the sizes divide."""
    pairs = list(zip(large[-rank:], small[-rank:], strict=True))
    if any(length % count for length, count in pairs):
        return None
    return [*large[:-rank], *(size for length, count in pairs for size in (count, length // count))]


def _adaptive_average(rank: int, shape: Any, x: Array, _: Any) -> Array:
    if blocks := _blocks(rank, x.shape, shape):
        return x.reshape(blocks).mean(range(-1, -2 * rank, -2))
    return _resampled(_average, rank, x, shape, False)


def _adaptive_average_backward(rank: int, grad: Array, x: Array) -> Array:
    if blocks := _blocks(rank, x.shape, grad.shape):
        return jnp.broadcast_to(jnp.expand_dims(grad * (grad.size / x.size), range(-1, -2 * rank, -2)), blocks)
    return _resampled(_average, rank, grad, x.shape, True)


_UPSAMPLERS = {
    1: "upsample_nearest1d _upsample_nearest_exact1d upsample_linear1d",
    2: "upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d upsample_bicubic2d "
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa",
    3: "upsample_nearest3d _upsample_nearest_exact3d upsample_trilinear3d",
}
for _rank, _names in _UPSAMPLERS.items():
    for _name in _names.split():
        lowering(f"{_name}.default", casts="wide", needs_shape=True)(partial(_upsample, _name, _rank))
        lowering(f"{_name}_backward.default", casts="wide")(partial(_upsample_backward, _name, _rank))
    lowering(f"_adaptive_avg_pool{_rank}d", casts="wide", needs_shape=True)(partial(_adaptive_average, _rank))
    lowering(f"_adaptive_avg_pool{_rank}d_backward", casts="wide")(partial(_adaptive_average_backward, _rank))
