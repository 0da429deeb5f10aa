"""Decide when a replayed step's `self.log` calls are made."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

from ..namespace import Trainer
from ..private import logged

_NO_BATCH = (None, None)


class LateLog:
    """Postpones the calls until someone reads logged values, or the next step is launched.

    The progress bar does not count as a reader: it shows the values of the step before. Nor does a read of one
    batch's values in evaluation, where only calls that log for the epoch are postponed.
    """

    def __init__(self, trainer: Trainer, hook: str) -> None:
        self._trainer, self._is_training = trainer, hook == "training_step"
        self._values = logged.Values(trainer, hook)
        self._log: Callable[[], Any] | None = None
        self._batch: tuple[Any, Any] = _NO_BATCH
        self._end_batch: Callable[[], None] | None = None
        self._is_bar = False

    @property
    def is_waiting(self) -> bool:
        return self._log is not None

    def postpone(self, log: Callable[[], Any]) -> None:
        self._log, self._batch = log, self._values.batch
        # An epoch's first calls reset the values of the last epoch, so they keep their place among other hooks'.
        if self._values.are_first():
            self.flush()

    def flush_if_next_is_read(self) -> None:
        """Call this before a batch starts. If its own values will be read at once, it need not wait twice."""
        if self._log and (self._trainer.is_last_batch or self._values.go_to_loggers()):
            self.flush()

    def flush(self) -> None:
        log, self._log = self._log, None
        end_batch, self._end_batch = self._end_batch, None
        if log is None:
            return
        # Lightning weighs logged values by the size of the present batch, which may be the next one by now.
        present = self._values.batch
        self._values.batch, self._batch = self._batch, _NO_BATCH
        log()
        if end_batch:
            end_batch()
            self._values.batch = present

    @contextmanager
    def installed(self) -> Iterator[None]:
        bar = self._trainer.progress_bar_callback
        with ExitStack() as stack:
            stack.enter_context(self._values.wrapping(self._read, self._end_or_wait))
            if bar and self._is_training:
                stack.enter_context(mock.patch.object(bar, "get_metrics", partial(self._read_for_bar, bar.get_metrics)))
            yield

    def _read(self, read: Callable[..., Any], *args: Any) -> Any:
        is_of_batch = any(args)  # It is `on_step`, if there is one.
        if not self._is_bar and (self._is_training or not is_of_batch):
            self.flush()
        return read(*args)

    def _end_or_wait(self, end_batch: Callable[[], None]) -> None:
        if self._log:
            self._end_batch, self._values.batch = end_batch, _NO_BATCH
        else:
            end_batch()

    def _read_for_bar(self, read: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._is_bar = not self._trainer.is_last_batch
        try:
            return read(*args, **kwargs)
        finally:
            self._is_bar = False
