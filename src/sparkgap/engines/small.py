"""Which tensors travel together.

Each input and output of a program costs the host more than a small parameter's arithmetic costs the device.
"""

from collections.abc import Iterable

from torch import Tensor

MAX_ELEMENTS = 2**12
"""Above this size, copying a tensor in and out of a batch costs more than passing it."""
_MAX_TOTAL = 2**16
"""XLA's CPU backend would share each slice of a larger batch out among its threads, however short the slice is."""


def batches(tensors: Iterable[Tensor], most: int = MAX_ELEMENTS, in_all: int = _MAX_TOTAL) -> list[list[Tensor]]:
    """Divide the small ones among batches of several, in their order. Both limits count elements."""
    found: list[list[Tensor]] = []
    total = in_all
    for tensor in tensors:
        if 0 < tensor.numel() <= most:
            total += tensor.numel()
            if total > in_all:
                found.append([])
                total = tensor.numel()
            found[-1].append(tensor)
    return [batch for batch in found if len(batch) > 1]
