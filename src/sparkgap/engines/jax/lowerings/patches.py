"""The values in each window of a convolution, side by side, for the CPU backend. Channels come last.

Either direction is one pass that gathers runs of channels, which is faster there than to pad, slice and join.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from sparkgap.engines.jax.arrays import Array


class Axis(NamedTuple):
    """One spatial dimension."""

    size: int
    kernel: int
    stride: int
    padding: int

    @property
    def windows(self) -> int:
        return (self.size + 2 * self.padding - self.kernel) // self.stride + 1

    @property
    def overlap(self) -> int:
        """The most windows that hold one position."""
        return math.ceil(self.kernel / self.stride)


def rows(x: Array, axes: tuple[Axis, ...]) -> Array:
    """A row has the channels at each place of the kernel, for one window of the batch."""
    is_pointwise = all(axis == Axis(axis.size, 1, 1, 0) for axis in axes)
    return (x if is_pointwise else _windows(x, axes)).reshape(len(x) * math.prod(axis.windows for axis in axes), -1)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _windows(x: Array, axes: tuple[Axis, ...]) -> Array:
    grid = _grid(axes, [axis.windows for axis in axes], [axis.kernel for axis in axes])
    positions = [window * axis.stride + place - axis.padding for axis, window, place in grid]
    return _taken(lax.optimization_barrier(x), positions)  # Each window would compute `x` again.


def _backward(axes: tuple[Axis, ...], _: None, grad: Array) -> tuple[Array]:
    """Each position adds up what it has in the last window that holds it, in the one before, and so on."""
    sizes, windows, places = [axis.size for axis in axes], [], []
    for axis, back, position in _grid(axes, [axis.overlap for axis in axes], sizes):
        windows.append(lax.div(position + axis.padding, np.int32(axis.stride)) - back)
        places.append(position + axis.padding - windows[-1] * axis.stride)
    terms = _taken(grad, [*windows, *places]).reshape(len(grad), -1, *sizes, grad.shape[-1])
    return (lax.optimization_barrier(terms.sum(1)),)


_windows.defvjp(lambda x, axes: (_windows(x, axes), None), _backward)


def _grid(axes: Sequence[Axis], outer: Sequence[int], inner: Sequence[int]) -> list[tuple[Axis, Array, Array]]:
    """Each axis with its two coordinates, on a grid of the outer sizes and then the inner ones."""
    along = partial(lax.broadcasted_iota, np.int32, (*outer, *inner))
    return [(axis, along(dim), along(len(axes) + dim)) for dim, axis in enumerate(axes)]


def _taken(x: Array, indices: Sequence[Array]) -> Array:
    """`indices` are for the dimensions between the first and the last. Where one is out of range, the result is 0."""
    flat: Array = 0
    is_inside: Array = True
    for index, size in zip(indices, x.shape[1:-1], strict=True):
        flat, is_inside = flat * size + index, is_inside & (index >= 0) & (index < size)
    flat, is_inside = lax.optimization_barrier((flat.ravel(), is_inside.ravel()))  # Once for the whole batch.
    found = jnp.take(x.reshape(len(x), -1, x.shape[-1]), flat, 1, mode="clip")
    return jnp.where(is_inside[:, None], found, 0).reshape(len(x), *indices[0].shape, -1)
