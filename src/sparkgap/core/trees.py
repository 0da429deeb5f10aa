"""Find the tensors in a batch."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

_LEAVES = frozenset({str, int, float, bool, bytes, type(None)})


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors of `named_tensors`, found faster."""
    if isinstance(value, Tensor):
        return [value]
    if type(value) in _LEAVES:
        return []
    if type(value) is dict:
        return [tensor for item in value.values() for tensor in tensors_in(item)]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [tensor for _, item in _children(value) for tensor in tensors_in(item)]


def named_tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor with the expression that reaches it."""
    if isinstance(value, Tensor):
        yield name, value
    else:
        for path, item in _children(value):
            yield from named_tensors(item, name + path)


def _children(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return []
