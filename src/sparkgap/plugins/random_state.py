"""What sparkgap adds to a checkpoint: the state of the random number generators, under one versioned key.

The device has no state of its own, since it derives its seeds from torch's generator. Only tensors, numbers, strings
and lists are stored, so that the checkpoint loads with `weights_only=True`.
"""

import random
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

KEY = "sparkgap"
VERSION = 1


def capture(generators: Sequence[torch.Generator] = ()) -> dict[str, Any]:
    """`generators` are those that data loaders hold."""
    python_version, python_words, python_gauss = random.getstate()
    numpy: Any = np.random.get_state(legacy=False)
    return {
        "version": VERSION,
        "torch": torch.get_rng_state(),
        "python": [python_version, list(python_words), python_gauss],
        "numpy": _as_lists(numpy),
        "generators": [generator.get_state() for generator in generators],
    }


def read(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the checkpoint's entry, if it has one that this release understands."""
    entry = checkpoint.get(KEY)
    version = entry.get("version") if isinstance(entry, dict) else None
    if entry is not None and version != VERSION:
        warnings.warn(
            f"The checkpoint's {KEY!r} entry has version {version!r}, and this sparkgap reads version {VERSION}. "
            "Training resumes, but with other random numbers than an unbroken run. Upgrade sparkgap to get those.",
            stacklevel=1,
        )
        return None
    return entry


def restore(entry: Mapping[str, Any], generators: Sequence[torch.Generator] = ()) -> None:
    python_version, python_words, python_gauss = entry["python"]
    random.setstate((python_version, tuple(python_words), python_gauss))
    np.random.set_state(entry["numpy"])
    torch.set_rng_state(entry["torch"])
    if len(generators) == len(entry["generators"]):
        for generator, state in zip(generators, entry["generators"], strict=True):
            generator.set_state(state)


def _as_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_lists(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
