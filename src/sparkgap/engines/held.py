"""What preflight must know of the tensors that stay on the devices."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from sparkgap.cluster.spec import Spec


class Held(NamedTuple):
    """A tensor that training keeps on the devices."""

    tensor: Tensor
    spec: Spec
    stays: bool
    """Whether it takes memory during programs that do not use it."""


def bytes_per_chip(tensor: Tensor, spec: Spec, mesh: Mapping[str, int]) -> int:
    ways = [math.prod(mesh[axis] for axis in axes) for axes in spec] or [1] * tensor.dim()
    return math.prod(-(-size // way) for size, way in zip(tensor.shape, ways, strict=True)) * tensor.element_size()
