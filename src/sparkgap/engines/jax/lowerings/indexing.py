"""Operators that read or write at indices. One that is out of range is reported apart, by `lazy.bounds`."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp

from sparkgap.engines.jax.arrays import Array
from sparkgap.engines.jax.lowerings.reductions import together
from sparkgap.engines.jax.lowerings.table import is_floating, lowering, table
from sparkgap.engines.jax.views import Layout

_MAX_PAIRS = 2**26
"""Beyond so many comparisons, the host's sort is quicker."""
_COMBINE = {"sum": "add", "mean": "add", "add": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def _narrow(index: Array, x: Array) -> Array:
    """TPUs emulate 64-bit integers."""
    if index.dtype.kind != "i":
        raise NotImplementedError  # A mask makes the shape depend on data.
    return index.astype(np.int32) if max(x.shape, default=0) < 2**31 else index


def _subscripts(x: Array, indices: list[Array]) -> Any:
    return x.at[tuple(slice(None) if index is None else _narrow(index, x) for index in indices)]


def _along(x: Array, dim: int, index: Array) -> Any:
    return _subscripts(x, [None] * (dim % x.ndim) + [index])


def _into_elements(dim: int, how: str, index: Array, x: Array, values: Array) -> Array:
    if dim % x.ndim and len(index) == len(x):  # Told that rows are independent, a mesh leaves each on its device.
        return jax.vmap(partial(_into_elements, dim % x.ndim - 1, how))(index, x, jnp.broadcast_to(values, index.shape))
    grids = list(jnp.indices(index.shape, np.int32, sparse=True))
    grids[dim] = index
    return _combine(_subscripts(x, grids), how, values)


def _into_slices(dim: int, how: str, index: Array, x: Array, values: Array) -> Array:
    return _combine(_along(x, dim, index), how, values)


def _corner(source: Array, index: Array) -> Array:
    return source[tuple(map(slice, index.shape))] if np.ndim(source) else source


def _gather(x: Array, dim: int, index: Array) -> Array:
    corner = x[tuple(slice(None if each == dim % x.ndim else size) for each, size in enumerate(index.shape))]
    return jnp.take_along_axis(corner, _narrow(index, x), dim, mode="clip")


def _combine(place: Any, how: str, values: Array) -> Array:
    if np.result_type(values).kind == "b":
        how = {"add": "max", "mul": "min"}.get(how, how)
    return getattr(place, "multiply" if how == "mul" else how)(values, mode="drop")


def _put(x: Array, indices: list[Array], values: Array, accumulate: bool) -> Array:
    given = [index for index in indices if index is not None]
    if len(given) == 1 and given[0].dtype == bool:
        before, mask = len(indices) - 1, given[0]
        if indices[-1] is None or values.size != 1 or mask.shape != x.shape[before : before + mask.ndim]:
            raise NotImplementedError
        mask, value = mask.reshape(mask.shape + (1,) * (x.ndim - before - mask.ndim)), values.reshape(())
        return jnp.where(mask, x + value if accumulate else value, x)
    place = _subscripts(x, indices)
    shape = place.get(mode="clip").shape
    try:
        values = jnp.broadcast_to(values.reshape(values.shape[max(0, values.ndim - len(shape)) :]), shape)
    except (TypeError, ValueError):
        raise NotImplementedError from None  # The CPU has the message.
    return _combine(place, "add" if accumulate else "set", values.astype(x.dtype))


def _scatter(x: Array, dim: int, index: Array, source: Array, reduce: str | None = None) -> Array:
    values = _corner(jnp.asarray(source).astype(x.dtype), index)
    return _into_elements(dim, _COMBINE[reduce] if reduce else "set", index, x, values) if index.size else x


def _reduced(into: Any, x: Array, dim: int, index: Array, source: Array, reduce: str, include_self: bool) -> Array:
    if x.dtype == bool:
        raise NotImplementedError
    how = _COMBINE[reduce]
    if not include_self:
        low, high = (-np.inf, np.inf) if is_floating(x) else (jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max)
        x = into(dim, "set", index, x, {"add": 0, "mul": 1, "max": low, "min": high}[how])
    x = into(dim, how, index, x, source)
    if reduce != "mean":
        return x
    counts = jnp.maximum(into(dim, "add", index, jnp.full(x.shape, include_self, x.dtype), 1), 1)
    return x / counts if is_floating(x) else x // counts


def _scatter_reduce(x: Array, dim: int, index: Array, source: Array, reduce: str, include_self: bool) -> Array:
    return _reduced(_into_elements, x, dim, index, _corner(source, index), reduce, include_self)


def _index_add(x: Array, dim: int, index: Array, source: Array, alpha: float) -> Array:
    return _into_slices(dim, "add", index, x, (source * alpha).astype(x.dtype))


def _put_flat(x: Array, index: Array, source: Array, accumulate: bool) -> Array:
    if index.size != source.size:
        raise NotImplementedError
    return _put(x.ravel(), [index.ravel()], source.ravel(), accumulate)


def _selected_rows(mask: Array, layout: Layout, shape: Sequence[int]) -> tuple[Array, Array, int]:
    """Which rows a mask selects, each one's place among those, and their length. A mask is the same along a row."""
    steps = [0] * (len(shape) - mask.ndim) + [step * (size > 1) for size, step in zip(*layout[1:], strict=True)]
    leading = max((dim + 1 for dim, step in enumerate(steps) if step), default=0)
    chosen = jnp.broadcast_to(mask, shape)[(slice(None),) * leading + (0,) * (len(shape) - leading)].ravel()
    return chosen, jnp.cumsum(chosen, dtype=np.int32) - 1, math.prod(shape[leading:])


@lowering("masked_scatter.default", needs_shape=True, needs_layouts=True)
def _masked_scatter(shape: Sequence[int], layouts: Sequence[Layout], x: Array, mask: Array, source: Array) -> Array:
    """A source that is too short is reported apart, by `lazy.domains`."""
    chosen, places, length = _selected_rows(mask, layouts[1], shape)
    if source.size < length or len(chosen) >= 2**31:
        raise NotImplementedError
    rows = source.ravel()[: source.size // length * length].reshape(-1, length).at[places].get(mode="clip")
    return jnp.where(chosen[:, None], rows, jnp.broadcast_to(x, shape).reshape(-1, length))


@lowering("masked_scatter_backward", needs_layouts=True)
def _masked_scatter_backward(layouts: Sequence[Layout], grad: Array, mask: Array, sizes: Sequence[int]) -> Array:
    shape = jnp.broadcast_shapes(grad.shape, mask.shape)
    chosen, places, length = _selected_rows(mask, layouts[1], shape)
    if len(chosen) >= 2**31:
        raise NotImplementedError
    rows = jnp.zeros((-(-math.prod(sizes) // length), length), grad.dtype)
    values = jnp.broadcast_to(grad, shape).reshape(-1, length)
    return rows.at[jnp.where(chosen, places, len(rows))].set(values, mode="drop").ravel()[: math.prod(sizes)]


@lowering("isin.Tensor_Tensor", casts="exact")
def _is_in(x: Array, choices: Array, assume_unique: bool, invert: bool) -> Array:
    if x.size * choices.size > _MAX_PAIRS:
        raise NotImplementedError
    return (x[..., None] == choices.ravel()).any(-1) != invert


@lowering("embedding_dense_backward", casts="wide", takes_empty=True)
def _embedding_backward(grad: Array, indices: Array, count: int, padding: int, by_frequency: bool) -> Array:
    zeros = jnp.zeros((count, grad.shape[-1]), grad.dtype)
    indices = _narrow(indices, zeros)
    summed = zeros.at[indices].add(grad, mode="drop")
    if by_frequency:
        summed /= jnp.maximum(jnp.zeros((count, 1), grad.dtype).at[indices].add(1, mode="drop"), 1)
    return summed.at[padding].set(0) if 0 <= padding < count else summed


@lowering("embedding_renorm", casts="wide")
def _renormalise(weight: Array, indices: Array, limit: float, order: float) -> Array:
    rows = weight.at[indices.ravel()]
    values = rows.get(mode="clip")
    norms = jnp.linalg.norm(values, order, -1, keepdims=True)
    return rows.set(jnp.where(norms > limit, values * (limit / (norms + 1e-7)), values), mode="drop")


def _negative_likelihood(x: Array, labels: Array, weight: Array, reduction: int, ignored: int) -> tuple[Array, Array]:
    is_label, weights = _labelled(x, labels, weight, ignored)
    losses = -jnp.where(is_label, x * weights, 0).sum(min(1, x.ndim - 1))
    if reduction == 0 and x.ndim > 1:
        return losses, 0
    loss, weight = together([jnp.add, jnp.add], [losses, weights.reshape(losses.shape)])
    return loss / weight if reduction == 1 else loss, weight


def _likelihood_backward(
    grad: Array, x: Array, labels: Array, weight: Array, reduction: int, ignored: int, total: Array
) -> Array:
    is_label, weights = _labelled(x, labels, weight, ignored)
    grad = jnp.expand_dims(grad, 1) if reduction == 0 and x.ndim > 1 else grad
    return jnp.where(is_label, -weights * (grad / total if reduction == 1 else grad), 0)


def _labelled(x: Array, labels: Array, weight: Array, ignored: int) -> tuple[Array, Array]:
    """Which elements count, and the weight of each sample. Unlike a gather, a comparison fuses with the softmax."""
    dim = min(1, x.ndim - 1)
    if math.prod(labels.shape) * x.shape[dim] != x.size:
        raise NotImplementedError
    labels = labels.reshape(*x.shape[:dim], 1, *x.shape[dim + 1 :])
    counts, labels = labels != ignored, labels.astype(np.int32)
    weights = jnp.where(counts, 1 if weight is None else weight.at[labels].get(mode="clip"), 0).astype(x.dtype)
    return counts & (labels == jnp.indices(x.shape, np.int32, sparse=True)[dim]), weights


table(
    {
        "index.Tensor _unsafe_index.Tensor": lambda x, indices: _subscripts(x, indices).get(mode="clip"),
        "embedding": lambda weight, indices, *_: _along(weight, 0, indices).get(mode="clip"),
        "index_put _index_put_impl": _put,
        "take": lambda x, index: _along(x.ravel(), 0, index).get(mode="clip"),
        "put": _put_flat,
    },
    takes_complex=True,
)
table(
    {
        "index_select.default": lambda x, dim, index: _along(x, dim, index).get(mode="clip"),
        "gather.default": _gather,
        "scatter.src scatter.value scatter.reduce scatter.value_reduce": _scatter,
        "index_copy.default": lambda x, dim, index, source: _along(x, dim, index).set(source, mode="drop"),
        "index_fill.int_Scalar index_fill.int_Tensor": lambda x, dim, index, value: _along(x, dim, index).set(
            jnp.asarray(value).astype(x.dtype).reshape(()), mode="drop"
        ),
    },
    needs_dims=True,
    takes_complex=True,
)
table(
    {
        "scatter_add.default": partial(_scatter, reduce="add"),
        "scatter_reduce.two": _scatter_reduce,
        "index_add.default": _index_add,
        "index_reduce": partial(_reduced, _into_slices),
    },
    casts="wide",
    needs_dims=True,
)
table(
    {
        "nll_loss_forward nll_loss2d_forward": _negative_likelihood,
        "nll_loss_backward nll_loss2d_backward": _likelihood_backward,
    },
    casts="wide",
)
