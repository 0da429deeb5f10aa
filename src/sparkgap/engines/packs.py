"""Many small tensors as views of one.

The optimizer state and the gradients of small parameters travel as a few flat tensors. The user sees ordinary views
of these, which take no work until they are read.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from sparkgap.core import torch_private
from sparkgap.core.memo import are_same
from sparkgap.engines.base import ReplayEngine

_on_device: "weakref.WeakSet[Pack]" = weakref.WeakSet()


class Pack:
    def __init__(self, flat: Tensor, shapes: Sequence[torch.Size], engine: ReplayEngine) -> None:
        self.flat, self._shapes = flat, list(shapes)
        self.views = list(flat.unbind()) if flat.is_cpu else engine.split(flat, shapes)
        self._probes = (Tensor.data_ptr,) if flat.is_cpu else engine.place_probes
        self._arrangement = object if flat.is_cpu else engine.arrangement
        self._last_intact: object = None
        self._places = self._find_places()
        self._holders = self._count_holders()
        if not flat.is_cpu:
            _on_device.add(self)

    def adopt(self, tensors: Sequence[Tensor]) -> None:
        """Turn existing tensors into the views, so that whoever holds one keeps seeing the live value."""
        for tensor, view in zip(tensors, self.views, strict=True):
            torch_private.swap_contents(tensor, view)
        self.views = list(tensors)
        self._places = self._find_places()

    def holds(self, tensors: Sequence[object]) -> bool:
        """Whether these are still the views, none replaced, rearranged or given other data."""
        return are_same(tensors, self.views) and self.is_intact()

    def is_reusable(self) -> bool:
        """Whether nobody else could notice a change of the data."""
        return self.is_intact() and self._count_holders() == self._holders

    def starts(self) -> dict[int, int]:
        """Where each view begins in `flat`, by `id`. It is empty once any of them has another place or shape."""
        if not self.is_intact() or [view.shape for view in self.views] != self._shapes:
            return {}
        return dict(zip(map(id, self.views), accumulate(map(Tensor.numel, self.views), initial=0), strict=False))

    def dissolve(self) -> None:
        """Give each view memory of its own."""
        for view in self.views:
            torch_private.swap_contents(view, view.clone())

    def is_intact(self) -> bool:
        """Whether each view still shows its stretch of `flat`."""
        arrangement = self._arrangement()
        if arrangement != self._last_intact and self._find_places() != self._places:
            return False
        self._last_intact = arrangement
        return True

    def _find_places(self) -> list[list[object]]:
        return [list(map(probe, self.views)) for probe in self._probes]

    def _count_holders(self) -> tuple[int, int, int]:
        in_python = sum(map(sys.getrefcount, self.views))
        return in_python, sum(map(torch_private.tensor_holders, self.views)), torch_private.storage_holders(self.flat)


def download(tensors: Sequence[Tensor], fetch: Callable[[Sequence[Tensor]], list[Tensor]]) -> list[Tensor]:
    """For a `fetch` that would compile a program for the views. Their packs travel whole, and the host cuts them."""
    memories = set(map(torch_private.storage_id, filter(torch_private.is_view, tensors)))
    packs = [pack for pack in _on_device if torch_private.storage_id(pack.flat) in memories] if memories else []
    places = {key: (pack.flat, start) for pack in packs for key, start in pack.starts().items()}
    if not places:
        return fetch(tensors)
    flats = {id(flat): flat for flat, _ in filter(None, map(places.get, map(id, tensors)))}
    copies = iter(fetch([*flats.values(), *(tensor for tensor in tensors if id(tensor) not in places)]))
    on_host = dict(zip(flats, copies, strict=False))

    def cut(view: Tensor) -> Tensor:
        flat, start = places[id(view)]
        return on_host[id(flat)][start : start + view.numel()].view(view.shape).clone()

    return [cut(tensor) if id(tensor) in places else next(copies) for tensor in tensors]
