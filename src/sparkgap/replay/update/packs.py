"""Many small tensors as views of one.

The optimizer state and the gradients of small parameters travel as a few flat tensors. The user sees ordinary views
of these, which take no work until they are read.
"""

import operator
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from sparkgap.core import torch_private
from sparkgap.engines.base import ReplayEngine


class Pack:
    def __init__(self, flat: Tensor, shapes: Sequence[torch.Size], engine: ReplayEngine) -> None:
        self.flat = flat
        self.views = list(flat.unbind()) if flat.is_cpu else engine.split(flat, shapes)
        self._probes = (Tensor.data_ptr,) if flat.is_cpu else engine.place_probes
        self._places = self._find_places()
        self._holders = self._count_holders()

    def adopt(self, tensors: Sequence[Tensor]) -> None:
        """Turn existing tensors into the views, so that whoever holds one keeps seeing the live value."""
        for tensor, view in zip(tensors, self.views, strict=True):
            torch_private.swap_contents(tensor, view)
        self.views = list(tensors)
        self._places = self._find_places()

    def holds(self, tensors: Sequence[object]) -> bool:
        """Whether these are still the views, none replaced, rearranged or given other data."""
        return len(tensors) == len(self.views) and all(map(operator.is_, tensors, self.views)) and self._is_intact()

    def is_reusable(self) -> bool:
        """Whether nobody else could notice a change of the data."""
        return self._is_intact() and self._count_holders() == self._holders

    def dissolve(self) -> None:
        """Give each view memory of its own."""
        for view in self.views:
            torch_private.swap_contents(view, view.clone())

    def _is_intact(self) -> bool:
        return self._find_places() == self._places

    def _find_places(self) -> list[list[object]]:
        return [list(map(probe, self.views)) for probe in self._probes]

    def _count_holders(self) -> tuple[int, int, int]:
        in_python = sum(map(sys.getrefcount, self.views))
        return in_python, sum(map(torch_private.tensor_holders, self.views)), torch_private.storage_holders(self.flat)
