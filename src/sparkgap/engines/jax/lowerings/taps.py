"""Convolutions for the CPU backend, as loops over the places of the kernel. Channels come last.

That backend runs each group apart. With groups or three dimensions, it takes gradients from a naive loop.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from sparkgap.engines.jax.arrays import Array
from sparkgap.engines.jax.lowerings.reductions import total

_MAX_UNROLLED = 49
"""So many places are summed in one pass. The time to compile grows with their number."""


class Window(NamedTuple):
    """Each field has a number for each spatial dimension."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]

    def spans(self) -> Array:
        return (np.array(self.kernel) - 1) * self.dilation + 1

    def places(self) -> Array:
        return np.array(list(np.ndindex(*self.kernel)), np.int32) * np.array(self.dilation, np.int32)

    def counts(self, x: Array) -> Array:
        return (x.shape[1:-1] - self.spans()) // self.stride + 1

    def seen(self, x: Array, place: Array) -> Array:
        """What one place of the kernel meets in each window."""
        sizes, zero = (len(x), *(self.counts(x) - 1) * self.stride + 1, x.shape[-1]), np.int32(0)
        stretch = lax.dynamic_slice(x, (zero, *place, zero), sizes, allow_negative_indices=False)
        return lax.slice(stretch, [0] * x.ndim, sizes, (1, *self.stride, 1))


def convolve(x: Array, filters: Array, window: Window, padding: Any, groups: int) -> Array:
    """`filters` has the kernel's dimensions, then a group's inputs, and then all outputs."""
    x = jnp.pad(x, [(0, 0), *padding, (0, 0)])
    if groups > 1 and filters.shape[-2] == 1:  # Each output gets a copy of its input.
        x, groups = jnp.repeat(x, filters.shape[-1] // groups, -1), filters.shape[-1]
    return _unpadded(x, filters, window, groups)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _unpadded(x: Array, filters: Array, window: Window, groups: int) -> Array:
    is_depthwise = math.prod(filters.shape[-2:]) == groups
    if groups > 1 and not is_depthwise:
        spatial = "DHW"[-len(window.kernel) :]
        names = (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C")
        return lax.conv_general_dilated(x, filters, window.stride, "VALID", None, window.dilation, names, groups)
    x = lax.optimization_barrier(x)  # Each place would compute it again.

    def add(sums: Array, item: tuple[Array, Array]) -> tuple[Array, None]:
        seen, weights = window.seen(x, item[0]), item[1]
        return sums + (seen * weights if is_depthwise else seen @ weights), None

    start = jnp.zeros((len(x), *window.counts(x), filters.shape[-1]), x.dtype)
    items = (window.places(), filters.reshape(-1, *filters.shape[-2:]))
    return lax.scan(add, start, items, unroll=_MAX_UNROLLED if is_depthwise else 1)[0]


def _of_input(x: Array, filters: Array, grad: Array, window: Window, groups: int) -> Array:
    """The gradient, spread out by the stride, under the mirrored filters."""
    sizes = zip(x.shape[1:-1], grad.shape[1:-1], window.spans(), window.stride, strict=True)
    gaps = [(span - 1, size - (count - 1) * step - 1, step - 1) for size, count, span, step in sizes]
    spread = lax.pad(grad, np.zeros((), grad.dtype), [(0, 0, 0), *gaps, (0, 0, 0)])
    by_group = jnp.flip(filters, range(x.ndim - 2)).reshape(*filters.shape[:-1], groups, -1)
    mirrored = by_group.swapaxes(-1, -3).reshape(*window.kernel, -1, x.shape[-1])
    return _unpadded(spread, mirrored, window._replace(stride=(1,) * len(gaps)), groups)


def _of_filters(x: Array, filters: Array, grad: Array, window: Window, groups: int) -> Array:
    rows = math.prod(grad.shape[:-1])
    by_group = grad.reshape(rows, groups, -1).transpose(1, 0, 2)

    def at(place: Array) -> Array:
        seen = window.seen(x, place)
        if math.prod(filters.shape[-2:]) == groups:
            return total(seen * grad, range(x.ndim - 1))
        return (seen.reshape(rows, groups, -1).transpose(1, 2, 0) @ by_group).transpose(1, 0, 2)

    return lax.map(at, window.places()).reshape(filters.shape)


def _backward(window: Window, groups: int, saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    return _of_input(*saved, grad, window, groups), _of_filters(*saved, grad, window, groups)


_unpadded.defvjp(lambda x, filters, *options: (_unpadded(x, filters, *options), (x, filters)), _backward)
