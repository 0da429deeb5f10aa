"""When the CPU backend does a convolution faster as a product of its patches with the filters."""

import math
from collections.abc import Sequence

_MAX_GROWTH = 2.5
"""The size of the patches, over that of the input or the result. Beyond it, copying them costs more than it saves."""
_MAX_ELEMENTS = 2**20
"""Larger patches leave the processor's cache."""
_MAX_KERNEL = 5
"""The graph, and so the time to compile it, grows with the kernel."""


def pays(input_size: int, weight: Sequence[int], positions: int) -> bool:
    """`weight` is a shape, and `positions` counts the windows of the whole batch."""
    filters, _, *kernel = weight
    most = max(math.prod(weight), min(_MAX_ELEMENTS, _MAX_GROWTH * max(input_size, positions * filters)))
    return max(kernel) <= _MAX_KERNEL and positions * math.prod(weight[1:]) <= most
