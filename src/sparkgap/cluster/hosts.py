"""The hosts of a pod: how they agree, and how each reads its own part of the data.

Tensors travel within XLA's programs. This channel carries decisions, shapes and odd batches. It is not torch's default
process group, with which torchmetrics would add up values that each host already has for the whole batch.
"""

import hashlib
import itertools
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed
from torch.utils.data import DistributedSampler, IterableDataset

from sparkgap.cluster import batching
from sparkgap.core import torch_private, trees

_T = TypeVar("_T")
_TIMEOUT = timedelta(minutes=30)
_INDICES_PER_MESSAGE = 256


class Hosts:
    def __init__(self, index: int = 0, count: int = 1, store: Any = None) -> None:
        self.index, self.count = index, count
        self._store = store
        self._serial = itertools.count()
        self._group = self._new(distributed.ProcessGroupGloo) if count > 1 else None

    def gather(self, value: _T) -> list[_T]:
        """Return the value of each host. All must call this."""
        if self._group is None:
            return [value]
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        sizes = [int(size) for size in self._gather(torch.tensor([len(data)], device="cpu"))]
        parts = self._gather(torch.nn.functional.pad(data, (0, max(sizes) - len(data))))
        return [pickle.loads(part[:size].numpy().tobytes()) for part, size in zip(parts, sizes, strict=True)]

    def broadcast(self, value: _T, source: int = 0) -> _T:
        return self.gather(value if self.index == source else None)[source]  # type: ignore[return-value]

    def share_weights(self, tensors: Sequence[Tensor]) -> None:
        """Give host tensors the first host's values, as each host fills its own devices."""
        digests = self.gather([_digest([tensor]) for tensor in tensors]) if self.count > 1 else [[]]
        for position, row in enumerate(zip(*digests, strict=True)):
            if len(set(row)) > 1:
                tensors[position].detach().copy_(self.broadcast(tensors[position].detach()))

    @contextmanager
    def as_default_group(self) -> Iterator[None]:
        """For code that knows no other way to reach the hosts."""
        is_needed = self.count > 1 and not distributed.is_initialized()
        if is_needed:
            self._new(
                lambda s, i, n, t: distributed.init_process_group("gloo", store=s, rank=i, world_size=n, timeout=t)
            )
        try:
            yield
        finally:
            if is_needed:
                distributed.destroy_process_group()

    def _new(self, make: Callable[..., Any]) -> Any:
        store = distributed.PrefixStore(f"sparkgap/{next(self._serial)}", self._store)
        return make(store, self.index, self.count, _TIMEOUT)

    def _gather(self, tensor: Tensor) -> list[Tensor]:
        assert self._group
        parts = [torch.empty_like(tensor) for _ in range(self.count)]
        self._group.allgather([parts], [tensor]).wait()
        return parts


PartUpload = Callable[[Sequence[Tensor]], list[Tensor] | None]
"""Makes global tensors of which this host has the given rows, or returns None if its devices need other rows."""


def global_batches(loader: Any, factor: int, hosts: Hosts, upload: PartUpload, may_split: bool) -> Any:
    """Return a loader of global batches, each of `factor` loader batches. It reads only this host's part of them."""
    sampler = batching.sampler_of(loader)
    is_split = isinstance(sampler, DistributedSampler)
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas != hosts.count:
        raise ValueError(
            f"The loader has a DistributedSampler with num_replicas={sampler.num_replicas}, but the run has "
            f"{hosts.count} process(es), each of which feeds all its devices. Remove the sampler."
        )
    if hosts.count == 1:
        return batching.enlarged(loader, factor)
    if (
        is_split
        or not may_split
        or not batching.has_batch_sampler(loader)
        or isinstance(loader.dataset, IterableDataset)
    ):
        own = batching.enlarged(loader, factor // hosts.count)
        return _Combined(own, hosts, upload, len(own) if is_split else None)
    whole = batching.enlarged(loader, factor)
    own = torch_private.with_batch_sampler(whole, _OwnIndices(whole.batch_sampler, hosts), 1)
    return _Combined(own, hosts, upload, batching.length_of(whole), may_repeat=False)


class _OwnIndices(batching.Wrapping):
    """This host's part of each batch that the first host draws, so that no two need the same seed."""

    def __init__(self, batch_sampler: Any, hosts: Hosts) -> None:
        super().__init__(batch_sampler)
        self._self_hosts = hosts

    def __iter__(self) -> Iterator[list[Any]]:
        return self.own_parts(lambda _: None)

    def own_parts(self, note_whole: Callable[[list[Any]], None]) -> Iterator[list[Any]]:
        hosts = self._self_hosts
        chunks = batching.groups(self.__wrapped__ if hosts.index == 0 else (), _INDICES_PER_MESSAGE)
        following, goes_on = next(chunks, []), True
        # A host with no part of the last batch gets ahead of the others, so the end must take no message of its own.
        while goes_on:
            chunk, following = following, next(chunks, [])
            chunk, goes_on = hosts.broadcast((chunk, bool(following)))
            for indices in chunk:
                note_whole(indices)
                start, end = (math.ceil(len(indices) * i / hosts.count) for i in (hosts.index, hosts.index + 1))
                if start < end:
                    yield list(indices[start:end])


class _Combined(batching.Wrapping):
    """Ends when every host's loader has. Where the parts are not alike, each host gets the whole batch."""

    def __init__(
        self, loader: Any, hosts: Hosts, upload: PartUpload, length: int | None, may_repeat: bool = True
    ) -> None:
        super().__init__(loader)
        self._self_hosts, self._self_upload = hosts, upload
        self._self_length, self._self_may_repeat = length, may_repeat and length is None

    def __len__(self) -> int:
        return super().__len__() if self._self_length is None else self._self_length

    def __iter__(self) -> Iterator[Any]:
        hosts, batches = self._self_hosts, self._own_batches()
        while True:
            batch = next(batches, None)
            outline = trees.map_tensors(batch, lambda t: t.to("meta") if t.dim() else t)
            outlines, states = zip(*hosts.gather((outline, torch.get_rng_state())), strict=True)
            torch.set_rng_state(states[0])  # The devices' seeds derive from it, and all hosts must give the same.
            if all(outline is None for outline in outlines):
                return
            yield self._combine(batch, outlines)

    def _own_batches(self) -> Iterator[Any]:
        """A stream that is the same on all hosts has not been split by its author, so the hosts take turns."""
        hosts, batches = self._self_hosts, iter(self.__wrapped__)
        if not self._self_may_repeat:
            return batches
        first = list(itertools.islice(batches, 1))
        is_same = len(set(hosts.gather(_digest(batching.arrays_in(first))))) == 1
        batches = itertools.chain(first, batches)
        return itertools.islice(batches, hosts.index, None, hosts.count) if is_same else batches

    def _combine(self, batch: Any, outlines: Sequence[Any]) -> Any:
        shapes = {None if o is None else tuple(array.shape for array in batching.arrays_in(o)) for o in outlines}
        tensors = [array for array in batching.arrays_in(batch) if isinstance(array, Tensor) and array.dim()]
        if len(shapes) == 1 and (uploaded := self._self_upload(tensors)):
            parts = iter(uploaded)
            whole = batching.concatenate(outlines)
            return trees.map_tensors(whole, lambda t: next(parts) if t.is_meta else t)
        return batching.concatenate([part for part in self._self_hosts.gather(batch) if part is not None])


def _digest(arrays: Sequence[Any]) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for array in arrays:
        is_tensor = isinstance(array, Tensor)
        digest.update(array.detach().contiguous().view(-1).view(torch.uint8).numpy() if is_tensor else array.tobytes())
    return digest.digest()
