"""What sparkgap adds to a checkpoint: the state of the random number generators, under one versioned key.

Only tensors, numbers, strings and lists are stored, so that the checkpoint loads with `weights_only=True`.
"""

import random
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparkgap.core import trees
from sparkgap.engines.base import Engine

KEY = "sparkgap"
VERSION = 1


def capture(device: Engine | None, generators: Sequence[torch.Generator] = ()) -> dict[str, Any]:
    """`generators` are those that data loaders hold."""
    python_version, python_words, python_gauss = random.getstate()
    numpy: Any = np.random.get_state(legacy=False)
    entry = {
        "version": VERSION,
        "torch": torch.get_rng_state(),
        "python": [python_version, list(python_words), python_gauss],
        "numpy": trees.walk(numpy, lambda x: x.tolist() if isinstance(x, np.ndarray | np.generic) else x),
        "generators": [generator.get_state() for generator in generators],
    }
    if device is not None and (state := device.random_state()) is not None:
        entry["devices"] = {device.device.type: state.cpu()}
    return entry


def combine(entries: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Make one entry of those of all ranks. It reads as the first rank's, which a job of another size takes."""
    return {**entries[0], "ranks": list(entries)} if len(entries) > 1 else entries[0]


def read(
    checkpoint: Mapping[str, Any], rank: int, world_size: int, path: object = None, needs_position: bool = False
) -> dict[str, Any] | None:
    """Return the checkpoint's entry for a rank, if it has one that this release understands."""
    entry = checkpoint.get(KEY)
    if entry is None:
        return None
    subject = f"The {KEY!r} entry of {'the checkpoint' if path is None else repr(str(path))}"
    version = entry.get("version") if isinstance(entry, dict) else None
    if type(version) is int and version > VERSION:
        warnings.warn(
            f"{subject} has version {version!r}, and this sparkgap reads version {VERSION}. "
            "Training resumes, but with other random numbers than an unbroken run. Upgrade sparkgap to get those.",
            stacklevel=1,
        )
        return None
    if flaw := _flaw(entry, needs_position):
        raise ValueError(
            f"{subject} is damaged: {flaw}. Copy the file again, resume from an earlier one, or delete that key from "
            "the checkpoint to resume with other random numbers."
        )
    own: dict[str, Any] = entry["ranks"][rank] if len(entry.get("ranks", ())) == world_size else entry
    return own


def restore(entry: Mapping[str, Any], device: Engine | None, generators: Sequence[torch.Generator] = ()) -> None:
    if device is not None:
        device.flush()  # Work that is waiting draws from the old state.
    random.setstate(_python_state(entry["python"]))
    np.random.set_state(entry["numpy"])
    torch.set_rng_state(entry["torch"])
    if len(generators) == len(entry["generators"]):
        for generator, state in zip(generators, entry["generators"], strict=True):
            generator.set_state(state)
    if device is not None:
        if (state := entry.get("devices", {}).get(device.device.type)) is not None:
            device.set_random_state(state)
        device.flush()  # Where seeds derive from the host's, this takes the new one.


def _flaw(entry: Any, needs_position: bool) -> str | None:
    """Each state is tried on a spare generator, as only that knows what it accepts."""
    if not isinstance(entry, dict):
        return f"it is of type {type(entry).__name__}"
    trials: dict[str, Callable[[Any], object]] = {
        "version": [VERSION].index,
        "torch": torch.Generator().set_state,
        "python": lambda state: random.Random(0).setstate(_python_state(state)),
        "numpy": lambda state: np.random.RandomState(getattr(np.random, state.get("bit_generator"))(0)).set_state(
            state
        ),
        "generators": lambda states: [torch.Generator().set_state(state) for state in list.copy(states)],
        "devices": lambda states: [Tensor.dim(state) for state in states.values()],
        "position": ["within", "before_validation", "end"].index,
        "ranks": lambda entries: list.copy(entries)[0],
    }
    optional = ("devices", "ranks") if needs_position else ("devices", "ranks", "position")
    for name, trial in trials.items():
        try:
            if name in entry or name not in optional:
                trial(entry[name])
        except Exception:
            return f"its {name!r} is {'not valid' if name in entry else 'missing'}"
    flaws = enumerate(_flaw(own, needs_position) for own in entry.get("ranks", ()))
    return next((f"for rank {rank}, {flaw}" for rank, flaw in flaws if flaw), None)


def _python_state(stored: Any) -> tuple[Any, ...]:
    version, words, gauss = stored
    return version, tuple(words), gauss
