"""Notice an input whose shape keeps changing."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from sparkgap.core.trees import named_leaves
from sparkgap.report.record import Unreplayable

QUIET_SIZES = 8
"""Sizes of one dimension that pass for a choice of buckets."""
_MAX_REMEMBERED = 256
_DEPTH = 3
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

    def add_within_objects(self, arguments: Mapping[str, Any]) -> None:
        """Take the shapes of tensors that are attributes, as those of a graph are."""
        objects = [(name + path, leaf) for name, value in arguments.items() for path, leaf in named_leaves(value)]
        found = {f"{name}.{key}": each for name, leaf in objects for key, each in _attributes(leaf, _DEPTH).items()}
        self.add(signature(list(found.values())), found)

    def culprit(self, batches: int) -> Unreplayable | None:
        """Name the input and dimension that has taken the most sizes, once that is too many for so many batches."""
        is_all_new = QUIET_SIZES < len(self.known) >= batches - 1
        is_many = is_all_new or len(self.known) > 2 * QUIET_SIZES
        return self.most_varied() if is_many or any(len(s) > QUIET_SIZES for s in self._sizes.values()) else None

    def most_varied(self) -> Unreplayable | None:
        (name, dimension), sizes = max(self._sizes.items(), key=lambda item: len(item[1]), default=(("", 0), ()))
        if len(sizes) < 2:
            return None
        return Unreplayable(
            f"gets a new shape again and again: dimension {dimension} of {name} has had {len(sizes)} sizes, "
            f"from {min(sizes)} to {max(sizes)}",
            remedy=REMEDY,
        )


def _attributes(value: Any, depth: int) -> dict[Any, Tensor]:
    """By their last names, since an object may keep them in private containers."""
    if isinstance(value, Tensor | Module | Optimizer | Iterator) or not depth:
        return {}
    found: dict[Any, Tensor] = {}
    for key, item in (value if type(value) is dict else getattr(value, "__dict__", {})).items():
        found = ({key: item} if isinstance(item, Tensor) else _attributes(item, depth - 1)) | found
    return found
