"""Convolutions of any rank, and their transposes."""

import math
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from sparkgap.engines.jax import target
from sparkgap.engines.jax.arrays import Array
from sparkgap.engines.jax.lowerings import taps
from sparkgap.engines.jax.lowerings.products import linear
from sparkgap.engines.jax.lowerings.reductions import total
from sparkgap.engines.jax.lowerings.table import each_of, is_floating, lowering, pulled_back
from sparkgap.engines.lazy import unfolding


def _plain(x: Array, weight: Array, stride: Any, padding: Any, dilation: Any, groups: int) -> Array:
    """Channels come last, in `x` and in the result."""
    spatial = "DHW"[-(x.ndim - 2) :]
    names, pairs = (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"), [(each, each) for each in padding]
    filters = jnp.moveaxis(weight, (0, 1), (-1, -2))
    convolve = partial(lax.conv_general_dilated, x, filters, stride, pairs, None, dilation, names, groups)
    if not target.current.is_plain_cpu:
        return convolve()
    if x.dtype.itemsize < 4:  # That backend has no narrower arithmetic.
        wide = _plain(x.astype(np.float32), weight.astype(np.float32), stride, padding, dilation, groups)
        return wide.astype(x.dtype)
    shape, is_usual = jax.eval_shape(convolve).shape, groups == 1 and set(dilation) == {1} and x.dtype == np.float32
    if not (is_usual and unfolding.pays(x.size, weight.shape, math.prod(shape[:-1]))):
        window = taps.Window(weight.shape[2:], tuple(stride), tuple(dilation))
        return taps.convolve(x, filters, window, pairs, groups) if groups > 1 or len(spatial) == 3 else convolve()
    # The CPU backend's own convolutions are slow with a stride, with few channels, or with fewer positions than those.
    x = jnp.pad(x, [(0, 0), *pairs, (0, 0)])
    for dim in reversed(range(1, x.ndim - 1)):
        x = _windows(x, dim, weight.shape[dim + 1], stride[dim - 1])
    return linear(x.reshape(-1, x.shape[-1]), jnp.moveaxis(weight, 1, -1).reshape(len(weight), -1)).reshape(shape)


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _windows(x: Array, dim: int, kernel: int, stride: int) -> Array:
    """Put the values of each window along `dim` side by side, in the last dimension."""
    span = (x.shape[dim] - kernel) // stride * stride + 1
    return jnp.concatenate([lax.slice_in_dim(x, i, i + span, stride, dim) for i in range(kernel)], -1)


def _windows_backward(dim: int, kernel: int, stride: int, x: Array, grad: Array) -> tuple[Array]:
    """Positions are summed by their remainder of the stride and then interleaved, as padding between them is slow."""

    def padded(part: Array, before: int, after: int) -> Array:
        return lax.pad(
            part, np.zeros((), x.dtype), [(before, after, 0) if d == dim else (0, 0, 0) for d in range(x.ndim)]
        )

    reach, parts = (kernel - 1) // stride, jnp.split(grad, kernel, -1)
    shifted = [padded(part, i // stride, reach - i // stride) for i, part in enumerate(parts)]
    phases = [sum(shifted[i + stride :: stride], shifted[i]) if i < kernel else 0 * shifted[0] for i in range(stride)]
    joined = jnp.concatenate(phases, dim + 1).reshape(*x.shape[:dim], -1, *x.shape[dim + 1 :])
    return (padded(joined, 0, x.shape[dim] - joined.shape[dim]),)


_windows.defvjp(lambda x, *options: (_windows(x, *options), x), _windows_backward)


def _convolved(shape: tuple[int, ...], x: Array, weight: Array, *options: Any) -> Array:
    stride, padding, dilation, is_transposed, _, groups = options
    stride, padding, dilation = (each_of(each, x.ndim - 2) for each in (stride, padding, dilation))
    if not is_floating(x) or x.dtype != weight.dtype or x.ndim != weight.ndim or min(padding) < 0:
        raise NotImplementedError
    plain = partial(_plain, weight=weight, stride=stride, padding=padding, dilation=dilation, groups=groups)
    x = jnp.moveaxis(x, 1, -1)
    if not is_transposed:
        return jnp.moveaxis(plain(x), -1, 1)
    # Output padding may make room for more windows than `x` has.
    wide = jax.ShapeDtypeStruct((shape[0], *shape[2:], shape[1]), x.dtype)
    x = jnp.pad(x, [(0, fits - has) for fits, has in zip(jax.eval_shape(plain, wide).shape, x.shape, strict=True)])
    return jnp.moveaxis(pulled_back(plain, wide.shape, x), -1, 1)


@lowering("convolution", needs_shape=True)
def _convolution(shape: tuple[int, ...], x: Array, weight: Array, bias: Array, *options: Any) -> Array:
    result = _convolved(shape, x, weight, *options)
    return result if bias is None else result + bias.reshape(-1, *[1] * (x.ndim - 2))


@lowering("convolution_backward")
def _convolution_backward(grad: Array, x: Array, weight: Array, _: Any, *options: Any) -> list[Array]:
    *options, wanted = options  # type: ignore[assignment]
    stride, padding, dilation, is_transposed, *others = options
    if is_transposed:  # JAX would transpose it again, into a form that the CPU backend runs slowly.
        plain, part = (stride, padding, dilation, False, *others), tuple(map(slice, x.shape))
        of_x, pull = jax.vjp(lambda weight: _convolved(x.shape, grad, weight, *plain)[part], weight)
        (of_weight,) = pull(x)
    else:
        of_x, of_weight = jax.vjp(lambda x, weight: _convolved(grad.shape, x, weight, *options), x, weight)[1](grad)
    rows = jnp.moveaxis(grad, 1, -1).astype(jnp.promote_types(grad.dtype, np.float32))
    grads = (of_x, of_weight, total(rows, range(x.ndim - 1)))
    return [each if is_wanted else None for each, is_wanted in zip(grads, wanted, strict=True)]
