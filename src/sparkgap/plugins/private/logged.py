"""The values that `self.log` has stored."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ..namespace import LightningModule, Trainer


@contextmanager
def inside_hook(module: LightningModule, name: str) -> Iterator[None]:
    """Make `self.log` behave as it does in the hook `name`."""
    attributes = vars(module)
    previous, attributes["_current_fx_name"] = attributes["_current_fx_name"], name
    try:
        yield
    finally:
        attributes["_current_fx_name"] = previous


def present_hook(module: LightningModule) -> str | None:
    return module._current_fx_name


def log_again(trainer: Trainer, hook: str) -> Callable[[str, Tensor, int | None], bool] | None:
    """A function that repeats a `self.log` call of a host scalar, given its name, value and batch size.

    It leaves out the checks, which take longer than a small model's step, so the caller must know that a call with the
    same options has passed them. It may keep the value, and returns False if the full call is needed.
    """
    results, connector = trainer._results, trainer._logger_connector
    if results is None or results.dataloader_idx is not None or connector.should_reset_tensors(hook):
        return None

    def log(name: str, value: Tensor, batch_size: int | None) -> bool:
        metric = results.get(f"{hook}.{name}")
        if metric is None or not metric.is_tensor or not metric.value.is_cpu:
            return False
        meta, state = metric.meta, vars(metric)
        if meta.on_epoch or meta._sync._should or value.dtype is not torch.float32:
            metric.forward(value, results._extract_batch_size(metric, batch_size, meta))
        else:  # Nothing is reduced.
            state["value"] = state["_forward_cache"] = value
            state["_computed"], state["_update_count"] = None, state["_update_count"] + 1
        state["has_reset"], connector._current_fx = False, hook
        return True

    return log


class Values:
    """The values that the batches of one loop have logged: by default, of a fit's training."""

    def __init__(self, trainer: Trainer, hook: str = "training_step") -> None:
        epochs = trainer.fit_loop.epoch_loop
        validation = epochs.val_loop if trainer.state.fn == "fit" else trainer.validate_loop
        loop: Any = {"training_step": epochs, "validation_step": validation}.get(hook, trainer.test_loop)
        self._trainer, self._results, self._connector = trainer, loop._results, trainer._logger_connector

    @property
    def batch(self) -> tuple[Any, Any]:
        """The batch by which new values are weighed, and its size once that is known."""
        return self._results.batch, self._results.batch_size

    @batch.setter
    def batch(self, batch: tuple[Any, Any]) -> None:
        self._results.batch, self._results.batch_size = batch

    def are_first(self) -> bool:
        """Whether this is an epoch's first batch, or nothing has been logged yet."""
        return self._connector._first_loop_iter is not False or not self._results

    def go_to_loggers(self) -> bool:
        """Whether the loggers get the values of the batch that is starting."""
        return bool(self._trainer.loggers and self._connector.should_update_logs)

    @contextmanager
    def wrapping(self, read: Callable[..., Any], end_batch: Callable[..., None]) -> Iterator[None]:
        """Wrap each read of the values, and the end of each batch. A wrapper's first argument is the stock function."""
        wrappers = [
            (self._results, "metrics", read),
            (self._connector, "epoch_end_reached", read),
            (self._connector, "on_batch_end", end_batch),
        ]
        with ExitStack() as stack:
            for owner, name, wrapper in wrappers:
                stack.enter_context(mock.patch.object(owner, name, functools.partial(wrapper, getattr(owner, name))))
            yield


def fetch_step_values(trainer: Trainer, download: Callable[[Sequence[Tensor]], list[Tensor]]) -> None:
    """Fetch this step's progress-bar values together. Lightning reads each from the device, several times."""
    results = trainer._results
    metrics = [
        metric
        for metric in (results.values() if results else ())
        if metric.meta.prog_bar and isinstance(metric._forward_cache, Tensor) and not metric._forward_cache.is_cpu
        if not metric.meta.enable_graph
    ]
    if metrics:
        for metric, value in zip(metrics, download([metric._forward_cache for metric in metrics]), strict=True):
            metric._forward_cache = value
