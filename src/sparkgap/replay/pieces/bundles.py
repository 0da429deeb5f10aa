"""The small tensors that a forward pass saves travel as one of each dtype. The host's cost is by the tensor."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

_MAX_ELEMENTS, _FEWEST = 2**14, 4


class Place(NamedTuple):
    bundle: torch.dtype
    start: int
    shape: torch.Size

    def within(self, bundle: Tensor) -> Tensor:
        return bundle[self.start : self.start + self.shape.numel()].view(self.shape)


def bundle(tensors: Iterable[Tensor]) -> tuple[dict[torch.dtype, Tensor], dict[int, Place]]:
    """The bundles, and the place of each tensor that has joined one, by `id`."""
    groups: dict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
    for tensor in tensors:
        if 0 < tensor.numel() <= _MAX_ELEMENTS and not tensor.is_complex():
            groups[tensor.dtype][id(tensor)] = tensor
    bundles, places = {}, {}
    for dtype, members in groups.items():
        if len(members) >= _FEWEST:
            start = 0
            for key, member in members.items():
                places[key], start = Place(dtype, start, member.shape), start + member.numel()
            bundles[dtype] = torch.cat([member.detach().reshape(-1) for member in members.values()])
    return bundles, places
