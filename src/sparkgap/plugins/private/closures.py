"""One training step: Lightning's closure, and what it makes of the step's output."""

import functools
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from unittest import mock

from torch import Tensor
from torch.optim import Optimizer

from ..namespace import LightningModule, Trainer, pytorch

Closure = pytorch.loops.optimization.automatic.Closure
ClosureResult = pytorch.loops.optimization.automatic.ClosureResult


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


def accepting_finished_steps(trainer: Trainer) -> AbstractContextManager[Any]:
    """Lightning divides and clones every loss, which would be a second program in each step."""
    return mock.patch.object(trainer.fit_loop.epoch_loop.automatic_optimization, "output_result_cls", _Result)


def reading_signature_once(trainer: Trainer) -> AbstractContextManager[Any]:
    """Lightning inspects `training_step` before every batch, to learn whether it takes `batch_idx`."""
    loop = trainer.fit_loop.epoch_loop
    build = loop._build_kwargs

    @functools.lru_cache(1)
    def takes_index(_: Any) -> bool:
        return "batch_idx" in build(OrderedDict(), None, 0)

    def build_quickly(kwargs: Any, batch: Any, batch_idx: int) -> Any:
        kwargs["batch"] = batch
        if takes_index(trainer.lightning_module.training_step):
            kwargs["batch_idx"] = batch_idx
        return kwargs

    return mock.patch.object(loop, "_build_kwargs", build_quickly)


class Stoppable:
    """The closure of one optimizer step, which its training step can bring to an early end."""

    def __init__(self, trainer: Trainer, closure: Any) -> None:
        self._trainer, self._closure = trainer, closure
        self.is_plain = type(closure) is Closure
        """Whether it is Lightning's own: the step, `zero_grad` and the backward pass, with nothing added."""
        self._skipped: tuple[Any, Any] | None = None

    @property
    def has_stopped(self) -> bool:
        return self._skipped is not None

    def run(self) -> Any:
        try:
            return self._closure()
        finally:
            if self._skipped:  # A hook may run the closure again.
                self._closure._zero_grad_fn, self._closure._backward_fn = self._skipped

    def stop_after_step(self) -> None:
        """Count `zero_grad` and the backward pass of a plain closure as done."""
        closure = self._closure
        self._skipped = closure._zero_grad_fn, closure._backward_fn
        closure._zero_grad_fn = closure._backward_fn = None
        if self._skipped[0] is None:  # The batch adds to the gradients of earlier ones.
            return
        progress = self._trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.zero_grad
        progress.increment_ready()
        progress.increment_started()
        progress.increment_completed()


def skips_backward(trainer: Trainer) -> bool:
    """True in the epoch in which StochasticWeightAveraging only updates batch norm."""
    return trainer.fit_loop.epoch_loop.automatic_optimization._skip_backward


def before_optimizer_step(module: LightningModule, optimizer: Optimizer) -> None:
    """Call the `on_before_optimizer_step` hooks, then clip."""
    module.trainer.precision_plugin._after_closure(module, optimizer)
