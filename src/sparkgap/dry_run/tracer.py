"""Load a copy of the user's module, and have the plug-ins for its namespace trace one training step."""

from importlib import import_module
from itertools import cycle, islice
from typing import Any

import lightning
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from sparkgap.cluster import batching
from sparkgap.engines.exported import Settings, Step


def trace(path: str, settings: Settings, rows: int | None, with_values: bool) -> Step:
    """`rows` is the size of the global batch, or None for the batch as it is."""
    torch.set_float32_matmul_precision(settings.matmul_precision)
    module, batch, scopes = torch.load(path, mmap=True, weights_only=False)
    for scope in scopes:
        scope.pop("__name__", None)  # Dynamo would look for a copied function's globals in the module of that name.
    package = "sparkgap" if isinstance(module, lightning.LightningModule) else "sparkgap.standalone"
    if rows is not None:
        batch = _resized(batch, batching.rows_of(batch), rows, with_values)
    return import_module(f"{package}.plugins.trainer.dry").trace_step(module, batch, settings, with_values)


def _resized(value: Any, old: int | None, new: int, with_values: bool) -> Any:
    if isinstance(value, Tensor):
        if not value.dim() or len(value) != old:
            return value
        return value[torch.arange(new) % old] if with_values else value[:1].expand(new, *value.shape[1:])
    if isinstance(value, list | tuple):
        if len(value) == old and not batching.arrays_in(value) and not hasattr(value, "_fields"):
            return type(value)(islice(cycle(value), new))
        items = [_resized(item, old, new, with_values) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return apply_to_collection(value, (Tensor, list, tuple), _resized, old, new, with_values, allow_frozen=True)
