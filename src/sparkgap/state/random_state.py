"""What sparkgap adds to a checkpoint: the state of the random number generators, under one versioned key.

Only tensors, numbers, strings and lists are stored, so that the checkpoint loads with `weights_only=True`.
"""

import random
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from sparkgap.engines.base import Device

KEY = "sparkgap"
VERSION = 1


def capture(device: Device | None, generators: Sequence[torch.Generator] = ()) -> dict[str, Any]:
    """`generators` are those that data loaders hold."""
    python_version, python_words, python_gauss = random.getstate()
    numpy: Any = np.random.get_state(legacy=False)
    entry = {
        "version": VERSION,
        "torch": torch.get_rng_state(),
        "python": [python_version, list(python_words), python_gauss],
        "numpy": _as_lists(numpy),
        "generators": [generator.get_state() for generator in generators],
    }
    if device is not None and (state := device.random_state()) is not None:
        entry["devices"] = {device.device.type: state.cpu()}
    return entry


def combine(entries: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Make one entry of those of all ranks. It reads as the first rank's, which a job of another size takes."""
    return {**entries[0], "ranks": list(entries)} if len(entries) > 1 else entries[0]


def read(checkpoint: Mapping[str, Any], rank: int, world_size: int) -> dict[str, Any] | None:
    """Return the checkpoint's entry for a rank, if it has one that this release understands."""
    entry = checkpoint.get(KEY)
    version = entry.get("version") if isinstance(entry, dict) else None
    if entry is not None and version != VERSION:
        warnings.warn(
            f"The checkpoint's {KEY!r} entry has version {version!r}, and this sparkgap reads version {VERSION}. "
            "Training resumes, but with other random numbers than an unbroken run. Upgrade sparkgap to get those.",
            stacklevel=1,
        )
        return None
    return entry["ranks"][rank] if entry and len(entry.get("ranks", ())) == world_size else entry


def restore(entry: Mapping[str, Any], device: Device | None, generators: Sequence[torch.Generator] = ()) -> None:
    if device is not None:
        device.cut()  # Work that is waiting draws from the old state.
    python_version, python_words, python_gauss = entry["python"]
    random.setstate((python_version, tuple(python_words), python_gauss))
    np.random.set_state(entry["numpy"])
    torch.set_rng_state(entry["torch"])
    if len(generators) == len(entry["generators"]):
        for generator, state in zip(generators, entry["generators"], strict=True):
            generator.set_state(state)
    if device is not None:
        if (state := entry.get("devices", {}).get(device.device.type)) is not None:
            device.set_random_state(state)
        device.cut()  # Where seeds derive from the host's, this takes the new one.


def _as_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_lists(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
