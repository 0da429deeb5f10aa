"""Upload a batch in one call."""

from typing import Any

from torch import Tensor

from sparkgap.backends.base import Runtime

_INERT = (str, int, float, bool, type(None))


def upload_batch(batch: Any, runtime: Runtime) -> Any | None:
    """Return the batch on the device, or None if it holds more than plain containers, host tensors and literals."""
    tensors: list[Tensor] = []
    if not _collect(batch, tensors) or not tensors:
        return None
    return _rebuild(batch, iter(runtime.upload(tensors)))


def _collect(value: Any, tensors: list[Tensor]) -> bool:
    kind = type(value)
    if kind is Tensor:
        tensors.append(value)
        return value.is_cpu and not (value.requires_grad or value.is_sparse or value.is_nested)
    if kind in (list, tuple, dict):
        return all(_collect(item, tensors) for item in (value.values() if kind is dict else value))
    return kind in _INERT


def _rebuild(value: Any, uploaded: Any) -> Any:
    kind = type(value)
    if kind is Tensor:
        return next(uploaded)
    if kind is dict:
        return {key: _rebuild(item, uploaded) for key, item in value.items()}
    return kind(_rebuild(item, uploaded) for item in value) if kind in (list, tuple) else value
