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
from sparkgap.engines.jax.lowerings import patches, taps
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
    rows = patches.rows(x, tuple(map(patches.Axis, x.shape[1:-1], weight.shape[2:], stride, padding)))
    return linear(rows, jnp.moveaxis(weight, 1, -1).reshape(len(weight), -1)).reshape(shape)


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


@lowering("convolution", needs_shape=True, convolves=True)
def _convolution(shape: tuple[int, ...], x: Array, weight: Array, bias: Array, *options: Any) -> Array:
    result = _convolved(shape, x, weight, *options)
    return result if bias is None else result + bias.reshape(-1, *[1] * (x.ndim - 2))


@lowering("convolution_backward", convolves=True)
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
