"""Notice an input whose shape keeps changing."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from sparkgap.core.trees import named_leaves
from sparkgap.report.record import Unreplayable

QUIET_SIZES = 8
"""Sizes of one dimension that pass for a choice of buckets."""
_MAX_REMEMBERED = 256
REMEDY = "Each shape costs a compile: pad batches to a few sizes, as sparkgap.PadToBuckets does."

Signature = tuple[Any, ...]


def signature(tensors: Sequence[Tensor]) -> Signature:
    return tuple((tensor.shape, tensor.dtype) for tensor in tensors)


class Shapes:
    """The shapes that one step has been given."""

    def __init__(self) -> None:
        self.known: set[Signature] = set()
        self._sizes: dict[tuple[str, int], set[int]] = defaultdict(set)

    def add(self, key: Signature, arguments: Mapping[str, Any]) -> str:
        """Take new shapes, and describe them."""
        found = [(name + path, leaf) for name, value in arguments.items() for path, leaf in named_leaves(value)]
        tensors = [(name, leaf) for name, leaf in found if isinstance(leaf, Tensor)]
        if len(self.known) < _MAX_REMEMBERED:
            self.known.add(key)
            for name, tensor in tensors:
                for dimension, size in enumerate(tensor.shape):
                    self._sizes[name, dimension].add(size)
        return ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors[:4])

    def culprit(self) -> Unreplayable | None:
        """Name the input and dimension that has taken the most sizes, once that is too many."""
        (name, dimension), sizes = max(self._sizes.items(), key=lambda item: len(item[1]), default=(("", 0), ()))
        if not sizes or (len(sizes) <= QUIET_SIZES and len(self.known) <= 2 * QUIET_SIZES):
            return None
        return Unreplayable(
            f"gets a new shape again and again: dimension {dimension} of {name} has had {len(sizes)} sizes, "
            f"from {min(sizes)} to {max(sizes)}",
            remedy=REMEDY,
        )
