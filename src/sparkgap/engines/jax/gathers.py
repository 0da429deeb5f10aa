"""Under fsdp, gather a step's small weights together.

XLA would gather each for the forward pass, and again for the backward pass. That saves next to no memory, and a
collective of this size takes as long as the devices take to meet.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

from jax import numpy as jnp
from torch import Tensor

from sparkgap.cluster.sharding import DATA
from sparkgap.engines import small
from sparkgap.engines.jax import functions, target, tensors
from sparkgap.engines.jax.arrays import Array

_MAX_ELEMENTS, _MAX_TOTAL = 2**16, 2**20
_MAX_BATCHES = 16
"""So a device holds at most 64 MB of them in float32, however many a model has."""


@contextmanager
def whole_within(weights: Sequence[Tensor]) -> Iterator[None]:
    """`weights` are inputs of the program that is being recorded. Those that the block leaves alone stay unchanged."""
    kinds, exchanged = defaultdict(list), []
    for weight in weights:
        if _split_dimension(weight) is not None:
            kinds[weight.dtype].append(weight)
    batches = [batch for kind in kinds.values() for batch in small.batches(kind, _MAX_ELEMENTS, _MAX_TOTAL)]
    for batch in batches[:_MAX_BATCHES]:
        copies = functions.apply(_gather, batch, dims=tuple(map(_split_dimension, batch)))
        for weight, whole in zip(batch, map(tensors.value_of, copies), strict=True):
            storage: Any = weight.untyped_storage()
            exchanged.append((storage, storage.value, whole))
            whole.origin, storage.value = ~storage.value.place, whole
    yield
    for storage, split, whole in exchanged:
        if storage.value is whole:
            storage.value = split


def _split_dimension(weight: Tensor) -> int | None:
    """None unless it is split over the batch's axis alone."""
    spec = tuple(getattr(tensors.value_of(weight).form.sharding, "spec", ()))
    return spec.index(DATA) if set(spec) - {None} == {DATA} else None


def _gather(*weights: Array, dims: tuple[int, ...]) -> list[Array]:
    where: Any = target.current
    moved = [jnp.moveaxis(weight, dim, 0) for weight, dim in zip(weights, dims, strict=True)]
    rows = [each.reshape(where.mesh.shape[DATA], -1) for each in moved]  # A device has one row of each.
    joined = jnp.concatenate(rows, 1)
    joined = where.constrained(where.constrained(joined, where.sharding(((DATA,),), joined.shape)), where.whole)
    parts = jnp.split(joined, list(accumulate(row.shape[1] for row in rows[:-1])), 1)
    return [jnp.moveaxis(part.reshape(each.shape), 0, dim) for part, each, dim in zip(parts, moved, dims, strict=True)]
