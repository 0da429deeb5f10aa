"""Where the Trainer's loops are, and how to stop and resume them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal
from unittest import mock

from ..namespace import SIGTERMException, Trainer

_Patch = AbstractContextManager[Any]


@contextmanager
def without_inference_mode(trainer: Trainer) -> Iterator[None]:
    """Make validate, test and predict use `no_grad`. Lazy tensors fail under `inference_mode`."""
    with (
        mock.patch.object(trainer.validate_loop, "inference_mode", False),
        mock.patch.object(trainer.test_loop, "inference_mode", False),
        mock.patch.object(trainer.predict_loop, "inference_mode", False),
    ):
        yield


def is_accumulating(trainer: Trainer) -> bool:
    return trainer.fit_loop._should_accumulate()


def stopping_between_steps(trainer: Trainer, end_batch: Callable[[Callable[[], bool]], None]) -> _Patch:
    """Call `end_batch` once a batch is counted, and make SIGTERM wait for accumulated gradients to be applied.

    `end_batch` is given a function that says whether another training batch comes next, with nothing in between.
    """
    loop = trainer.fit_loop.epoch_loop
    finish = loop.on_advance_end

    def finish_batch(fetcher: Any) -> None:
        end_batch(lambda: not (loop._is_training_done or trainer.should_stop or loop._should_check_val_fx(fetcher)))
        try:
            finish(fetcher)
        except SIGTERMException:  # It is raised last, and again after the next batch.
            if not (is_accumulating(trainer) and trainer.lightning_module.automatic_optimization):
                raise

    return mock.patch.object(loop, "on_advance_end", finish_batch)


@contextmanager
def noting_sigterm(trainer: Trainer, note: Callable[[], None]) -> Iterator[None]:
    """Have SIGTERM call `note` and nothing else. Lightning's handler starts a collective, amid whichever is running."""
    with (
        mock.patch.object(trainer._signal_connector, "_sigterm_notifier_fn", lambda *_: note()),
        mock.patch.object(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None),
    ):
        yield


def noting_requeue(trainer: Trainer, note: Callable[[], None]) -> _Patch:
    """Have SLURM's signal call `note` and nothing else. Lightning's handler saves, which takes all ranks."""
    return mock.patch.object(trainer._signal_connector, "_slurm_sigusr_handler_fn", lambda *_: note())


def requeue(trainer: Trainer) -> None:
    """Save a checkpoint, and have SLURM queue the job again."""
    connector, environment = trainer._signal_connector, trainer._accelerator_connector.cluster_environment
    type(connector)._slurm_sigusr_handler_fn(connector, environment.requeue_signal, None)  # type: ignore[attr-defined,arg-type]


def act_on_sigterm(trainer: Trainer) -> None:
    """Make the loops stop at their next chance."""
    trainer._signal_connector.received_sigterm = True


def position_in_epoch(trainer: Trainer) -> Literal["within", "before_validation", "end"]:
    """Say whether batches of this epoch are left, only its validation, or nothing."""
    loop = trainer.fit_loop.epoch_loop
    progress: Any = loop.batch_progress.current
    if not loop._num_ready_batches_reached() or progress.processed < progress.ready:
        return "within"
    fetcher = trainer.fit_loop._data_fetcher
    is_due = progress.completed < progress.processed and fetcher is not None and loop._should_check_val_fx(fetcher)
    return "before_validation" if is_due else "end"


def starting_next_epoch_afresh(trainer: Trainer, rewind: Callable[[], None], validation_was_due: bool) -> _Patch:
    """Call `rewind`, then begin the next epoch of a resumed fit as an unbroken fit would.

    Left alone, Lightning keeps an iterator that it made before the fit began, and may skip the epoch's start hooks.
    """
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    start_epoch = fit_loop.on_advance_start
    is_pending = True

    def start_epoch_afresh() -> None:
        nonlocal is_pending
        progress: Any = fit_loop.epoch_progress
        if is_pending and progress.total.processed == progress.total.started:  # Otherwise it closes the old one first.
            is_pending = False
            rewind()
            if validation_was_due:  # This skips the validation, but draws its loader's seed.
                epoch_loop.val_loop.increment_progress_to_evaluation_end()
            if epoch_loop.restarted_on_train_batch_end:
                epoch_loop.batch_progress.increment_completed()
                epoch_loop._batches_that_stepped += 1
            for tracker in (progress.total, progress.current):
                tracker.completed = tracker.processed
            for loop in (fit_loop, epoch_loop, epoch_loop.val_loop):
                loop.on_iteration_done()
            if interval := trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
                fit_loop._last_train_dl_reload_epoch = (trainer.current_epoch - 1) // interval * interval
        start_epoch()

    return mock.patch.object(fit_loop, "on_advance_start", start_epoch_afresh)
