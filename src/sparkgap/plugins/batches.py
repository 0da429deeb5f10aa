"""Upload a batch in one call."""

from collections import OrderedDict, UserDict
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sparkgap.cluster.batching import Wrapping
from sparkgap.core import trees
from sparkgap.engines.base import MeshRuntime, Runtime

_INERT = (str, int, float, bool, type(None))


def upload_batch(batch: Any, runtime: Runtime, likely: Sequence[Tensor] = ()) -> Any | None:
    """Return the batch on the device, or None if it holds more than plain containers, host tensors and literals."""
    tensors = [leaf for leaf in trees.leaves(batch, _may_move_itself) if type(leaf) not in _INERT]
    if not tensors or not all(map(_is_plain_tensor, tensors)):
        return None
    uploaded = iter(runtime.upload_ahead(tensors, likely))
    return trees.map_tensors(batch, lambda _: next(uploaded))


def _is_plain_tensor(leaf: Any) -> bool:
    return type(leaf) is Tensor and leaf.is_cpu and not (leaf.requires_grad or leaf.is_sparse or leaf.is_nested)


def _may_move_itself(value: Any) -> bool:
    """Lightning calls the `to` of a class that has one. That of Hugging Face's batches only moves the tensors."""
    kind = type(value)
    if issubclass(kind, UserDict):
        return not kind.__module__.startswith("transformers.")
    return kind not in (list, tuple, dict, OrderedDict) and not (issubclass(kind, tuple) and not hasattr(value, "to"))


class Uploading(Wrapping):
    """A loader whose batches go straight to their shards."""

    def __init__(self, loader: Any, runtime: MeshRuntime) -> None:
        super().__init__(loader)
        self._self_runtime = runtime

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __iter__(self) -> Any:
        for batch in self.__wrapped__:
            uploaded = upload_batch(batch, self._self_runtime)
            yield self._self_runtime.spread(batch) if uploaded is None else uploaded
