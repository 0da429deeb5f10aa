"""Upload a batch in one call."""

import copy
from collections import OrderedDict, UserDict
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sparkgap.engines.base import Runtime

_INERT = (str, int, float, bool, type(None))


def upload_batch(batch: Any, runtime: Runtime, likely: Sequence[Tensor] = ()) -> Any | None:
    """Return the batch on the device, or None if it holds more than plain containers, host tensors and literals."""
    tensors: list[Tensor] = []
    if not _collect(batch, tensors) or not tensors:
        return None
    return _rebuild(batch, iter(runtime.upload_ahead(tensors, likely)))


def _collect(value: Any, tensors: list[Tensor]) -> bool:
    kind = type(value)
    if kind is Tensor:
        tensors.append(value)
        return value.is_cpu and not (value.requires_grad or value.is_sparse or value.is_nested)
    if _is_mapping(value):
        return all(_collect(item, tensors) for item in value.values())
    if _is_sequence(value):
        return all(_collect(item, tensors) for item in value)
    return kind in _INERT


def _rebuild(value: Any, uploaded: Any) -> Any:
    if type(value) is Tensor:
        return next(uploaded)
    if _is_mapping(value):
        result = copy.copy(value)
        result.update({key: _rebuild(item, uploaded) for key, item in value.items()})
        return result
    if _is_sequence(value):
        items = [_rebuild(item, uploaded) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _is_mapping(value: Any) -> bool:
    # Any other class may have a `to` of its own. That of Hugging Face's batches only moves the tensors.
    kind = type(value)
    return kind in (dict, OrderedDict) or (issubclass(kind, UserDict) and kind.__module__.startswith("transformers."))


def _is_sequence(value: Any) -> bool:
    is_named = isinstance(value, tuple) and hasattr(value, "_fields") and not hasattr(value, "to")
    return is_named or type(value) in (list, tuple)
