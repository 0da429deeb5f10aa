"""Save a fit that gets a signal, and have a resumed one draw the random numbers of the unbroken one."""

import os
import signal
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from sparkgap.cluster.batching import sampler_of
from sparkgap.engines.base import Engine
from sparkgap.state import random_state

from ..namespace import ModelCheckpoint, Trainer
from ..private import loaders, loops


class Fit:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.resumed_state: Mapping[str, Any] | None = None
        self._got_sigterm = self._got_requeue = False

    def start_training(self, engine: Engine, cleanup: ExitStack) -> None:
        trainer, entry, self.resumed_state = self.trainer, self.resumed_state, None
        if not entry:
            return

        def rewind() -> None:
            random_state.restore(entry, engine, _generators(trainer))

        rewind()
        # A loader with a state of its own has been put where it was, and must not be started again.
        keeps_position = any(hasattr(loader, "load_state_dict") for loader in loaders.training_loaders(trainer))
        if entry["position"] != "within" and not keeps_position:
            validation_was_due = entry["position"] == "before_validation"
            cleanup.enter_context(loops.starting_next_epoch_afresh(trainer, rewind, validation_was_due))

    def note_sigterm(self) -> None:
        self._got_sigterm = True

    def note_requeue(self, evaluates_together: bool) -> None:
        """Ranks that evaluate each by itself can meet at any time then, and need not let the job's time run out."""
        if evaluates_together or self.trainer.training:
            self._got_requeue = True
        else:
            loops.requeue(self.trainer)

    def agree_on_signals(self) -> None:
        """All ranks act after the same batch, whichever of them got a signal."""
        any_rank = partial(self.trainer.strategy.reduce_boolean_decision, all=False)
        if not any_rank(self._got_sigterm or self._got_requeue):
            return
        if any_rank(self._got_requeue):
            loops.requeue(self.trainer)
            self._got_requeue = False  # Also if this rank's own signal has come meanwhile.
        if any_rank(self._got_sigterm):
            loops.act_on_sigterm(self.trainer)

    def save_for_resuming(self) -> None:
        trainer, outcome = self.trainer, "Checkpointing is off, so nothing was saved."
        if callbacks := trainer.checkpoint_callbacks:
            callback = next((each for each in callbacks if isinstance(each, ModelCheckpoint)), ModelCheckpoint())
            # The name is one that ckpt_path="last" finds, and that no ModelCheckpoint writes or deletes.
            name = f"{callback.CHECKPOINT_NAME_LAST}-sigterm{callback.FILE_EXTENSION}"
            path = os.path.join(callback.dirpath or trainer.default_root_dir, name)
            trainer.save_checkpoint(path, weights_only=False)
            trainer.strategy.checkpoint_io.teardown()  # A wrapper may still be writing.
            outcome = f"To resume: trainer.fit(model, ckpt_path={path!r})"
        if trainer.is_global_zero:
            print(
                f"\nsparkgap: stopped by SIGTERM at step {trainer.global_step}. {outcome}", file=sys.stderr, flush=True
            )


def stop_evaluating(trainer: Trainer) -> None:
    """Ranks may evaluate different numbers of batches, so there is no point at which to agree."""
    loops.act_on_sigterm(trainer)
    if trainer.strategy.launcher:
        trainer.strategy.launcher.kill(signal.SIGTERM)


def capture(trainer: Trainer, engine: Engine | None) -> dict[str, Any]:
    """What a checkpoint needs for `Fit.resumed_state`."""
    return {**random_state.capture(engine, _generators(trainer)), "position": loops.position_in_epoch(trainer)}


def _generators(trainer: Trainer) -> list[torch.Generator]:
    """The generators that the training loaders shuffle with, other than torch's global one."""
    owners = (owner for loader in loaders.training_loaders(trainer) for owner in (loader, sampler_of(loader)))
    found = (getattr(owner, "generator", None) for owner in owners)
    return list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())
