"""XLA's persistent compile cache, which spares a later process the compiles of an earlier one."""

import os

import torch_xla

from sparkgap.core.environment import cache_folder
from sparkgap.engines.torch_xla import private

# The CPU backend writes entries that it cannot load, and Neuron's compiler keeps a cache of its own.
_LOADS_ON = ("TPU",)


def use_persistent_cache() -> None:
    """An `XLA_PERSISTENT_CACHE_PATH` of the user's, even an empty one, is left alone."""
    if private.runtime.device_type() not in _LOADS_ON or "XLA_PERSISTENT_CACHE_PATH" in os.environ:
        return
    if private.graphs.has_compiled():  # torch_xla reads the setting once.
        return
    if folder := cache_folder(f"torch_xla-{torch_xla.__version__}"):
        private.runtime.initialize_cache(str(folder))
