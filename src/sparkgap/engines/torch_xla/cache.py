"""XLA's persistent compile cache, which spares a later process the compiles of an earlier one."""

import os
import warnings
from pathlib import Path

import torch_xla

from sparkgap.engines.torch_xla import private

# The CPU backend writes entries that it cannot load, and Neuron's compiler keeps a cache of its own.
_LOADS_ON = ("TPU",)


def use_persistent_cache() -> None:
    """An `XLA_PERSISTENT_CACHE_PATH` of the user's, even an empty one, is left alone."""
    if private.runtime.device_type() not in _LOADS_ON or "XLA_PERSISTENT_CACHE_PATH" in os.environ:
        return
    if private.graphs.has_compiled():  # torch_xla reads the setting once.
        return
    try:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sparkgap"
        root.mkdir(mode=0o700, parents=True, exist_ok=True)  # Entries are code that this user will run.
        folder = root / f"torch_xla-{torch_xla.__version__}"
        folder.mkdir(exist_ok=True)
    except (OSError, RuntimeError) as error:
        warnings.warn(
            f"Compiled programs will not be kept between runs ({error}). Set XDG_CACHE_HOME to a writable folder.",
            stacklevel=1,
        )
        return
    private.runtime.initialize_cache(str(folder))
