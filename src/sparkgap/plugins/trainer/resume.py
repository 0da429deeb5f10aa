"""Make a resumed fit draw the random numbers of the unbroken one."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from sparkgap.engines.base import Device
from sparkgap.state import random_state

from .. import lightning_private
from ..namespace import Trainer


def capture(trainer: Trainer, device: Device | None) -> dict[str, Any]:
    return {
        **random_state.capture(device, _generators(trainer)),
        "position": lightning_private.position_in_epoch(trainer),
    }


def restore(trainer: Trainer, entry: Mapping[str, Any], device: Device, cleanup: ExitStack) -> None:
    """Call this as training starts."""

    def rewind() -> None:
        random_state.restore(entry, device, _generators(trainer))

    rewind()
    # A loader with a state of its own has been put where it was, and must not be started again.
    keeps_position = any(hasattr(loader, "load_state_dict") for loader in lightning_private.training_loaders(trainer))
    if entry["position"] != "within" and not keeps_position:
        validation_was_due = entry["position"] == "before_validation"
        cleanup.enter_context(lightning_private.starting_next_epoch_afresh(trainer, rewind, validation_was_due))


def _generators(trainer: Trainer) -> list[torch.Generator]:
    """The generators that the training loaders shuffle with, other than torch's global one."""
    found = {}
    for loader in lightning_private.training_loaders(trainer):
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))
        for owner in (loader, sampler):
            generator = getattr(owner, "generator", None)
            if isinstance(generator, torch.Generator):
                found[id(generator)] = generator
    return list(found.values())
