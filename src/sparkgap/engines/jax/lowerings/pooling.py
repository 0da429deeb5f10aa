"""Pooling over windows of one size, and the largest of windows of any."""

import math
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from jax import lax
from jax import numpy as jnp

from sparkgap.engines.jax import target
from sparkgap.engines.jax.arrays import Array
from sparkgap.engines.jax.lowerings.table import each_of, is_floating, lowering, pulled_back

_NOWHERE = np.int32(2**31 - 1)
_SMALL_WINDOW = 16


class _Windows:
    """The arguments of `lax.reduce_window` that give a result of the shape `pooled`."""

    def __init__(
        self, rank: int, shape: Any, pooled: Any, kernel: Any, stride: Any, padding: Any, dilation: Any = 1
    ) -> None:
        lead = len(shape) - rank
        self.kernel, self.stride = ([1] * lead + each_of(each, rank) for each in (kernel, stride or kernel))
        self.dilation, before = [1] * lead + each_of(dilation, rank), [0] * lead + each_of(padding, rank)
        spans = [
            (n - 1) * s + (k - 1) * d + 1
            for n, s, k, d in zip(pooled, self.stride, self.kernel, self.dilation, strict=True)
        ]
        self.padding = [(low, max(0, span - low - size)) for low, span, size in zip(before, spans, shape, strict=True)]

    def reduce(self, operands: Any, start: Any, combine: Any) -> Any:
        return lax.reduce_window(operands, start, combine, self.kernel, self.stride, self.padding, None, self.dilation)


def _positions(x: Array, rank: int) -> Array:
    """The number of each element within its plane."""
    return jnp.broadcast_to(jnp.arange(math.prod(x.shape[-rank:]), dtype=np.int32).reshape(x.shape[-rank:]), x.shape)


def _larger(one: Any, other: Any) -> tuple[Array, Array]:
    """As on the CPU, the first of equal values wins, and the last NaN."""
    (a, i), (b, j) = one, other
    wins = lax.select(b != b, (a != a) & (i > j), (a != a) | (a > b) | ((a == b) & (i < j)))
    return lax.select(wins, a, b), lax.select(wins, i, j)


def _nothing(x: Array) -> tuple[Array, Array]:
    return np.array(-np.inf if is_floating(x) else jnp.iinfo(x.dtype).min, x.dtype), _NOWHERE


def _max_pool(rank: int, shape: Any, x: Array, *options: Any) -> Any:
    return _Windows(rank, x.shape, shape, *options[:4]).reduce((x, _positions(x, rank)), _nothing(x), _larger)


def _max_pool_backward(rank: int, grad: Array, x: Array, *options: Any) -> Array:
    windows, indices = _Windows(rank, x.shape, grad.shape, *options[:4]), options[-1].astype(np.int32)
    if math.prod(windows.kernel) > _SMALL_WINDOW or target.current.is_plain_cpu:
        return _to_positions(rank, "add", x.shape, grad, indices)
    # Each place in the window gives a padded array. That fuses, where a chip runs a scatter one element at a time.
    result, positions = 0, _positions(x, rank)
    for place in product(*map(range, windows.kernel)):
        starts = [k * d - low for k, d, (low, _) in zip(place, windows.dilation, windows.padding, strict=True)]
        sizes = zip(starts, x.shape, grad.shape, windows.stride, strict=True)
        gaps = [(start, size - start - (count - 1) * step - 1, step - 1) for start, size, count, step in sizes]
        is_chosen = lax.pad(indices, _NOWHERE, gaps) == positions
        result += jnp.where(is_chosen, lax.pad(grad, np.zeros((), grad.dtype), gaps), 0)
    return result


def _to_positions(rank: int, how: str, shape: Any, values: Array, indices: Array) -> Array:
    planes = math.prod(shape[:-rank])
    place = jnp.zeros((planes, math.prod(shape[-rank:])), values.dtype).at[
        np.arange(planes)[:, None], indices.reshape(planes, -1)
    ]
    return getattr(place, how)(values.reshape(planes, -1), mode="drop")


def _largest_of(x: Array, members: list[Array]) -> Any:
    """`members` has, for each pooled dimension, the places of each window: [planes or 1, windows, size]."""
    rank, planes = len(members), x.reshape(-1, math.prod(x.shape[-len(members) :]))
    places = 0
    for dim, each in enumerate(members):
        shape = [len(each), *[1] * 2 * rank]
        shape[1 + dim], shape[1 + rank + dim] = each.shape[1:]
        places = places * x.shape[dim - rank] + each.reshape(shape)
    values = planes.at[np.arange(len(planes)).reshape(-1, *[1] * 2 * rank), places].get(mode="clip")
    places = jnp.broadcast_to(places, values.shape).astype(np.int32)
    return lax.reduce((values, places), _nothing(x), _larger, range(1 + rank, 1 + 2 * rank))


def _adaptive_max_pool(rank: int, shape: Any, x: Array, _: Any) -> Any:
    sizes = list(zip(x.shape[-rank:], shape[-rank:], strict=True))
    if all(length % count == 0 for length, count in sizes):
        kernel = [length // count for length, count in sizes]
        return _max_pool(rank, shape, x, kernel, kernel, 0, 1)
    members = []
    for length, count in sizes:
        starts, ends = np.arange(count) * length // count, -(-np.arange(1, count + 1) * length // count)
        members.append(np.minimum(starts[:, None] + np.arange(max(ends - starts)), ends[:, None] - 1)[None])
    return _largest_of(x, members)


def _fractional_max_pool(rank: int, shape: Any, x: Array, kernel: Any, _: Any, samples: Array) -> Any:
    if samples.size < rank * (planes := math.prod(x.shape[:-rank])):
        raise NotImplementedError
    samples, members = samples.reshape(-1, rank)[:planes, :: -1 if rank == 2 else 1], []
    for dim, (length, count, size) in enumerate(
        zip(x.shape[-rank:], shape[-rank:], each_of(kernel, rank), strict=True)
    ):
        step, sample = np.array((length - size) / max(count - 1, 1), samples.dtype), samples[:, dim, None]
        starts = ((np.arange(count).astype(samples.dtype) + sample) * step).astype(np.int32) - (sample * step).astype(
            np.int32
        )
        members.append(starts.at[:, -1].set(length - size)[..., None] + np.arange(size))
    return _largest_of(x, members)


def _average_pool(rank: int, shape: Any, x: Array, kernel: Any, stride: Any, padding: Any, *options: Any) -> Array:
    _, counts_padding, divisor = options
    if not is_floating(x):
        raise NotImplementedError
    windows, counts = _Windows(rank, x.shape, shape, kernel, stride, padding), np.ones((), x.dtype)
    for dim in range(-rank, 0):
        low, starts = windows.padding[dim][0], np.arange(shape[dim]) * windows.stride[dim] - windows.padding[dim][0]
        margin = low if counts_padding else 0
        inside = np.minimum(starts + windows.kernel[dim], x.shape[dim] + margin) - np.maximum(starts, -margin)
        counts = counts[..., None] * inside.astype(x.dtype)
    return windows.reduce(x, np.zeros((), x.dtype), lax.add) / (divisor or counts)


def _average_pool_backward(rank: int, grad: Array, x: Array, *options: Any) -> Array:
    return pulled_back(lambda x: _average_pool(rank, grad.shape, x, *options), x.shape, grad)


def _to_largest(rank: int, grad: Array, x: Array, *options: Any) -> Array:
    return _to_positions(rank, "add", x.shape, grad, options[-1])


def _unpool(rank: int, shape: Any, x: Array, indices: Array, *_: Any) -> Array:
    return _to_positions(rank, "set", shape, x, indices)


for _rank in (2, 3):
    for _name, _forward, _backward in (
        ("max_pool{}d_with_indices", _max_pool, _max_pool_backward),
        ("adaptive_max_pool{}d", _adaptive_max_pool, _to_largest),
        ("fractional_max_pool{}d", _fractional_max_pool, _to_largest),
        ("avg_pool{}d", _average_pool, _average_pool_backward),
    ):
        lowering(_name.format(_rank), casts="wide", needs_shape=True)(partial(_forward, _rank))
        lowering(f"{_name.format(_rank)}_backward", casts="wide")(partial(_backward, _rank))
    lowering(f"max_unpool{_rank}d", needs_shape=True)(partial(_unpool, _rank))
