"""Upload a batch in one call."""

from collections import OrderedDict, UserDict
from collections.abc import Callable
from typing import Any

from torch import Tensor

from sparkgap.cluster.batching import Wrapping
from sparkgap.core import trees
from sparkgap.engines.base import Engine

from .topology.base import Topology

_INERT = (str, int, float, bool, type(None))


def upload_batch(batch: Any, upload: Callable[..., list[Tensor]], topology: Topology) -> Any | None:
    """Return the batch on the device, or None if it holds more than plain containers, host tensors and literals."""
    tensors = [leaf for leaf in trees.leaves(batch, _may_move_itself) if type(leaf) not in _INERT]
    if not tensors or not all(map(_is_plain_tensor, tensors)):
        return None
    uploaded = iter(upload(tensors, topology.specs_of_batch(tensors)))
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

    def __init__(self, loader: Any, engine: Engine, topology: Topology) -> None:
        super().__init__(loader)
        self._self_engine, self._self_topology = engine, topology

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __iter__(self) -> Any:
        for batch in self.__wrapped__:
            uploaded = upload_batch(batch, self._self_engine.upload, self._self_topology)
            yield self._self_topology.spread(batch, self._self_engine) if uploaded is None else uploaded
