"""Every private name of Lightning that sparkgap uses. tests/test_contracts.py pins their behaviour."""

import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

from lightning.pytorch.loops.optimization.automatic import Closure, ClosureResult
from lightning.pytorch.plugins.io.wrapper import _WrappingCheckpointIO as WrappingCheckpointIO
from torch import Tensor
from torch.optim import Optimizer

from .namespace import LightningModule, Trainer

__all__ = ["WrappingCheckpointIO"]

LOGGED_VALUES = "_logger_connector"
"""The attribute through which `trainer.callback_metrics` and its kin reach what `self.log` has stored."""


@dataclass
class FinishedStep:
    """The output of a training step whose loss is already divided by the accumulation count, and differentiated."""

    loss: Tensor
    output: Any


class _Result(ClosureResult):
    @classmethod
    def from_training_step_output(cls, training_step_output: Any, normalize: int = 1) -> ClosureResult:
        if not isinstance(training_step_output, FinishedStep):
            return ClosureResult.from_training_step_output(training_step_output, normalize)
        output = training_step_output.output
        extra = {key: value for key, value in output.items() if key != "loss"} if isinstance(output, Mapping) else {}
        result = ClosureResult(None, extra=extra)
        result.closure_loss = result.loss = training_step_output.loss
        return result


@contextmanager
def accepting_finished_steps(trainer: Trainer) -> Iterator[None]:
    """Lightning divides and clones every loss, which would be a second program in each step."""
    with mock.patch.object(trainer.fit_loop.epoch_loop.automatic_optimization, "output_result_cls", _Result):
        yield


@contextmanager
def without_inference_mode(trainer: Trainer) -> Iterator[None]:
    """Make validate, test and predict use `no_grad`. Lazy tensors fail under `inference_mode`."""
    with (
        mock.patch.object(trainer.validate_loop, "inference_mode", False),
        mock.patch.object(trainer.test_loop, "inference_mode", False),
        mock.patch.object(trainer.predict_loop, "inference_mode", False),
    ):
        yield


def precision_flag() -> str | None:
    """The `precision=` of the Trainer that is handing its choices to a strategy right now.

    Only the stack tells its stock plug-in, which stands for the flag, from one that the user chose.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "_lazy_init_strategy":
            connector = frame.f_locals["self"]
            is_users = connector._precision_plugin_flag not in (None, connector.strategy._precision_plugin)
            return None if is_users else str(connector._precision_flag)
    return None


def is_plain_closure(closure: Any) -> bool:
    """Whether `closure` is Lightning's own: the step, `zero_grad` and the backward pass, with nothing added."""
    return type(closure) is Closure


def skips_backward(trainer: Trainer) -> bool:
    """True in the epoch in which StochasticWeightAveraging only updates batch norm."""
    return trainer.fit_loop.epoch_loop.automatic_optimization._skip_backward


def is_accumulating(trainer: Trainer) -> bool:
    return trainer.fit_loop._should_accumulate()


def before_optimizer_step(module: LightningModule, optimizer: Optimizer) -> None:
    """Call the `on_before_optimizer_step` hooks, then clip."""
    module.trainer.precision_plugin._after_closure(module, optimizer)


@contextmanager
def inside_hook(module: LightningModule, name: str) -> Iterator[None]:
    """Make `self.log` behave as it does in the hook `name`."""
    attributes = vars(module)
    previous, attributes["_current_fx_name"] = attributes["_current_fx_name"], name
    try:
        yield
    finally:
        attributes["_current_fx_name"] = previous


def log_again(trainer: Trainer, hook: str, name: str, value: Tensor, batch_size: int | None) -> bool:
    """Repeat a `self.log` call of a host scalar without its checks, which take longer than a small model's step.

    The caller knows that a call with the same options has passed them. Returns False if the full call is needed.
    """
    results, connector = trainer._results, trainer._logger_connector
    if results is None or results.dataloader_idx is not None or connector.should_reset_tensors(hook):
        return False
    key = f"{hook}.{name}"
    metric = results.get(key)
    if metric is None or not metric.is_tensor or not metric.value.is_cpu:
        return False
    results.update_metrics(key, value, results._extract_batch_size(metric, batch_size, metric.meta))
    connector._current_fx = hook
    return True


def transfer_hook_owner(trainer: Trainer) -> Any:
    """The module or data module whose `transfer_batch_to_device` applies."""
    selector = trainer._data_connector._datahook_selector
    return selector.get_instance("transfer_batch_to_device") if selector else trainer.lightning_module


def after_batch_transfer(module: LightningModule, batch: Any, dataloader_idx: int) -> Any:
    return module._call_batch_hook("on_after_batch_transfer", batch, dataloader_idx)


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
