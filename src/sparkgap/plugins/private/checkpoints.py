"""Lightning's private reader of checkpoints. tests/contracts/test_checkpoint_contracts.py pins its behaviour."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..namespace import pytorch


def extend_load_from_checkpoint(load: Callable[[str, Any, bool | None], dict[str, Any] | None]) -> None:
    """Offer `load` each path that `load_from_checkpoint` cannot open. If it returns None, the error stands."""
    saving: Any = pytorch.core.saving
    stock = saving.pl_load

    @functools.wraps(stock)
    def extended(path_or_url: Any, map_location: Any = None, weights_only: bool | None = None) -> Any:
        try:
            return stock(path_or_url, map_location=map_location, weights_only=weights_only)
        except Exception:  # What opening a directory raises depends on the system and the store.
            is_path = isinstance(path_or_url, str | Path)
            if not is_path or (checkpoint := load(str(path_or_url), map_location, weights_only)) is None:
                raise
            return checkpoint

    saving.pl_load = extended
