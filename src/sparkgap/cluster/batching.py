"""Make a loader give the batches of several devices at once."""

import math
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader
from wrapt import ObjectProxy

from sparkgap.core import torch_private, trees

_ARRAYS = (Tensor, np.ndarray)


def enlarged(loader: Any, factor: int) -> Any:
    """Return a loader, each of whose batches holds the samples of `factor` of the given one's."""
    if factor == 1:
        return loader
    if not has_batch_sampler(loader):
        return (_SizedJoining if length_of(loader) is not None else _Joining)(loader, factor)
    # This way the collate function sees the whole batch, and pads it as one.
    old = loader.batch_sampler
    new = BatchSampler(old.sampler, old.batch_size * factor, old.drop_last) if type(old) is BatchSampler else None
    return torch_private.with_batch_sampler(loader, _Grouped(old, factor) if new is None else new, factor)


def has_batch_sampler(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and loader.batch_sampler is not None


def sampler_of(loader: Any) -> Any:
    return getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))


def length_of(loader: Any) -> int | None:
    try:
        return len(loader) if isinstance(loader, Sized) else None
    except (TypeError, NotImplementedError):
        return None


def groups(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    iterator = iter(items)
    while group := list(islice(iterator, size)):
        yield group


class Wrapping(ObjectProxy):
    """A loader or sampler that is iterated in another way, and is the original in all else, such as `set_epoch`."""

    def __len__(self) -> int:
        raise TypeError("This loader has no length.")

    def __bool__(self) -> bool:
        return True

    # Lightning would look through a proxy for a list, and take its items for loaders.
    __class__: Any = property(type)


class _Joining(Wrapping):
    def __init__(self, wrapped: Any, factor: int) -> None:
        super().__init__(wrapped)
        self._self_factor = factor

    def __iter__(self) -> Iterator[Any]:
        return map(concatenate, groups(self.__wrapped__, self._self_factor))


class _SizedJoining(_Joining):
    def __len__(self) -> int:
        return math.ceil(len(self.__wrapped__) / self._self_factor)


class _Grouped(_SizedJoining):
    def __iter__(self) -> Iterator[Any]:
        return (list(chain.from_iterable(group)) for group in groups(self.__wrapped__, self._self_factor))


def concatenate(batches: Sequence[Any]) -> Any:
    """Join batches along their first dimension."""
    if len(batches) == 1:
        return batches[0]
    rows = []
    for batch in batches:
        sizes = {len(array) for array in arrays_in(batch) if array.ndim}
        if len(sizes) != 1:
            raise _unjoinable("batch", f"has tensors with the first dimensions {sorted(sizes)}")
        rows.append(sizes.pop())
    return _join(batches, rows, "batch")


def rows_of(batch: Any) -> int | None:
    """The first dimension of the first tensor, which is how Lightning tells a batch's size."""
    return next((len(array) for array in arrays_in(batch) if array.ndim), None) or None


def arrays_in(batch: Any) -> list[Any]:
    return [leaf for leaf in trees.leaves(batch) if isinstance(leaf, _ARRAYS)]


def _join(values: Sequence[Any], rows: list[int], path: str) -> Any:
    first = values[0]
    if isinstance(first, _ARRAYS) and first.ndim:
        if len({value.shape[1:] for value in values}) > 1:
            raise _unjoinable(path, f"has the shapes {[tuple(value.shape) for value in values]}")
        return torch.cat(list(values)) if isinstance(first, Tensor) else np.concatenate(values)
    if isinstance(first, list | tuple) and not arrays_in(first) and list(map(len, values)) == rows:
        return trees.rebuilt(first, dict(enumerate(chain.from_iterable(values))))  # One string or the like a sample.
    parts = [trees.children(value) or {} for value in values]
    if parts[0] and all(part.keys() == parts[0].keys() for part in parts):
        columns = {key: [part[key] for part in parts] for key in parts[0]}
        return trees.rebuilt(
            first, {key: _join(each, rows, path + trees.access(first, key)) for key, each in columns.items()}
        )
    is_plain = isinstance(first, _ARRAYS) or not arrays_in(first)
    if is_plain and all(value == first for value in values):
        return first
    raise _unjoinable(path, f"is a {type(first).__name__} that differs between them")


def _unjoinable(path: str, problem: str) -> ValueError:
    return ValueError(
        f"The batches of several devices cannot be joined into one: {path} {problem}. Use a DataLoader with a "
        "batch_size, or pass split_batches=True. On several hosts, also pad to one fixed length."
    )
