"""Load a copy of the user's module, and have the plug-ins for its namespace trace one training step."""

from importlib import import_module
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from sparkgap.cluster import batching
from sparkgap.core import trees
from sparkgap.dry_run.call import package_for
from sparkgap.engines.exported import Settings, Step


def trace(path: str, settings: Settings, rows: int | None, with_values: bool) -> Step:
    """`rows` is the size of the global batch, or None for the batch as it is."""
    torch.set_float32_matmul_precision(settings.matmul_precision)
    module, batch, scopes = torch.load(path, mmap=True, weights_only=False)
    for scope in scopes:
        scope.pop("__name__", None)  # Dynamo would look for a copied function's globals in the module of that name.
    if rows is not None:
        batch = _resized(batch, batching.rows_of(batch), rows, with_values)
    return import_module(f"{package_for(module)}.plugins.trainer.dry").trace_step(module, batch, settings, with_values)


def _resized(batch: Any, old: int | None, new: int, with_values: bool) -> Any:
    def has_rows(value: Any) -> bool:
        """Whether it holds one string or the like for each sample."""
        is_sequence = isinstance(value, list | tuple) and not hasattr(value, "_fields")
        return is_sequence and len(value) == old and not batching.arrays_in(value)

    def resize(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.dim() and len(leaf) == old:
            return leaf[torch.arange(new) % old] if with_values else leaf[:1].expand(new, *leaf.shape[1:])
        return type(leaf)(islice(cycle(leaf), new)) if has_rows(leaf) else leaf

    return trees.walk(batch, resize, is_leaf=has_rows)
