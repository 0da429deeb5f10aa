"""Operators that copy, join and pad."""

from functools import partial

import numpy as np
from jax import lax
from jax import numpy as jnp

from sparkgap.engines.jax.arrays import Array
from sparkgap.engines.jax.lowerings.table import lowering, pulled_back, table


def _pairs(x: Array, padding: list[int]) -> list[tuple[int, int]]:
    """torch lists the last dimension first."""
    given = list(zip(padding[::2], padding[1::2], strict=True))[::-1]
    return [(0, 0)] * (x.ndim - len(given)) + given


@lowering("constant_pad_nd", casts="exact", takes_complex=True, takes_empty=True)
def _pad(x: Array, padding: list[int], value: Array) -> Array:
    return lax.pad(x, value, [(before, after, 0) for before, after in _pairs(x, padding)])


def _extend(mode: str, x: Array, padding: list[int]) -> Array:
    pairs = _pairs(x, padding)
    grown = jnp.pad(x, [(max(before, 0), max(after, 0)) for before, after in pairs], mode)
    return lax.pad(grown, np.zeros((), x.dtype), [(min(before, 0), min(after, 0), 0) for before, after in pairs])


def _extend_backward(mode: str, grad: Array, x: Array, padding: list[int]) -> Array:
    return pulled_back(partial(_extend, mode, padding=padding), x.shape, grad)


for _name, _mode in (("reflection", "reflect"), ("replication", "edge")):
    lowering(" ".join(f"{_name}_pad{n}d" for n in "123"))(partial(_extend, _mode))
    lowering(" ".join(f"{_name}_pad{n}d_backward" for n in "123"), casts="wide")(partial(_extend_backward, _mode))


@lowering("cat.default", casts="exact", takes_complex=True, takes_empty=True)
def _join(parts: list[Array], dim: int) -> Array:
    return jnp.concatenate([part for part in parts if part.size], dim)


@lowering("stack.default", casts="exact", takes_complex=True)
def _stack(parts: list[Array], dim: int) -> Array:
    """torch would join them along `dim` and then split that, which moves a batch between the devices of a mesh."""
    return jnp.concatenate([jnp.expand_dims(part, dim) for part in parts], dim)


@lowering("select_backward", takes_complex=True)
def _select_backward(grad: Array, shape: list[int], dim: int, index: int) -> Array:
    start = index % shape[dim]
    return _slice_backward(jnp.expand_dims(grad, dim), shape, dim, start, start + 1, 1)


@lowering("slice_backward", takes_complex=True, takes_empty=True)
def _slice_backward(grad: Array, shape: list[int], dim: int, start: int, end: int, step: int) -> Array:
    if not grad.size:
        return jnp.zeros(shape, grad.dtype)
    taken, gaps = range(shape[dim])[start:end:step], [(0, 0, 0)] * len(shape)
    gaps[dim] = (taken[0], shape[dim] - 1 - taken[-1], step - 1)
    return lax.pad(grad, np.zeros((), grad.dtype), gaps)


@lowering("repeat", takes_complex=True)
def _repeat(x: Array, counts: list[int]) -> Array:
    """A broadcast, through which `merges.py` can follow a batch. The result is reshaped."""
    sizes = [1] * (len(counts) - x.ndim) + list(x.shape)
    spread = [size for pair in zip(counts, sizes, strict=True) for size in pair]
    return lax.broadcast_in_dim(x.reshape(sizes), spread, range(1, len(spread), 2))


def _roll(x: Array, shifts: list[int], dims: list[int]) -> Array:
    return jnp.roll(x, shifts, dims) if dims else jnp.roll(x, shifts[0])


table({"clone": lambda x: x, "copy.default": lambda x, source: source}, takes_complex=True)
table(
    {
        "flip": jnp.flip,
        "roll": _roll,
        "tril": jnp.tril,
        "triu": jnp.triu,
    },
    needs_dims=True,
    takes_complex=True,
)
