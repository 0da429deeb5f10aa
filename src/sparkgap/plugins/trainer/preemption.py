"""The checkpoint that SIGTERM leaves behind."""

import os
import sys

from ..namespace import ModelCheckpoint, Trainer


def save_for_resuming(trainer: Trainer) -> None:
    if not trainer.checkpoint_callbacks:
        _say(trainer, f"stopped by SIGTERM at step {trainer.global_step}. Checkpointing is off, so nothing was saved.")
        return
    callback = next((c for c in trainer.checkpoint_callbacks if isinstance(c, ModelCheckpoint)), ModelCheckpoint())
    # The name is one that ckpt_path="last" finds, and that no ModelCheckpoint writes or deletes.
    name = f"{callback.CHECKPOINT_NAME_LAST}-sigterm{callback.FILE_EXTENSION}"
    path = os.path.join(callback.dirpath or trainer.default_root_dir, name)
    trainer.save_checkpoint(path, weights_only=False)
    trainer.strategy.checkpoint_io.teardown()  # A wrapper may still be writing.
    _say(
        trainer, f"stopped by SIGTERM at step {trainer.global_step}. To resume: trainer.fit(model, ckpt_path={path!r})"
    )


def _say(trainer: Trainer, text: str) -> None:
    if trainer.is_global_zero:
        print(f"\nsparkgap: {text}", file=sys.stderr, flush=True)
