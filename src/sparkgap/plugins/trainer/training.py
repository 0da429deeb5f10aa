"""One training batch, as Lightning's calls to the strategy see it.

Lightning calls `optimizer_step`, which calls a closure, which calls `training_step`, `zero_grad` and `backward`.
A batch takes one of three paths through these:

- whole: `training_step` launches forward, backward and the update as one program.
- split: that program ends with the gradients. Hooks then see them, and the update follows.
- traced: every call does its ordinary work on lazy tensors.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from sparkgap.backends.base import Runtime
from sparkgap.interrupts import HeldInterrupt
from sparkgap.replay import locations
from sparkgap.replay.clipping import Clipping
from sparkgap.replay.engine import Engine, Objective, Outcome
from sparkgap.replay.optimizers import Planner, Update, check_known
from sparkgap.replay.recorder import Recorder, Recording
from sparkgap.replay.report import Fallback, Report, Unreplayable, record_fallback, refusal
from sparkgap.replay.updater import step_known, unfused

from .. import lightning_private
from ..namespace import Trainer, rank_zero_info
from . import hooks
from .deferred_log import DeferredLog

_STEP = "training_step"
_FORBIDDEN = {
    lightning_private.LOGGED_VALUES: Unreplayable(
        "reads values that self.log has stored", remedy="Read them in a hook such as on_train_batch_start."
    )
}


class TrainingSteps:
    """Runs the training batches of one fit."""

    def __init__(
        self,
        trainer: Trainer,
        strategy_class: type,
        runtime: Runtime,
        replay: bool | Literal["require"],
        report: Report,
    ) -> None:
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._strategy_class = strategy_class
        self._runtime = runtime
        self._replay = replay
        self._report = report
        self._recorder = Recorder(self._module, _STEP, runtime, _FORBIDDEN)
        self._engine = Engine(runtime, trainer.precision_plugin.train_step_context)
        self._planner = Planner(runtime)
        self._log = DeferredLog(self._module)
        self._interrupt = HeldInterrupt()
        self._takes_iterator = "dataloader_iter" in inspect.signature(self._module.training_step).parameters
        self._batch_is_counted = False
        self._replayed = False
        self._outcome: Outcome | None = None
        self._fusable: Optimizer | None = None
        self._updated = False

    def release(self) -> None:
        """Free device memory now, rather than when the garbage collector finds this object."""
        self._interrupt.release(deliver=False)
        self._recorder.release()
        self._engine.release()
        self._planner.release()
        self._outcome = None

    def start_batch(self) -> None:
        self._batch_is_counted = False

    def end_batch(self) -> None:
        self._interrupt.release()

    def training_step(self, args: Sequence[Any], plain_step: Callable[[], Any]) -> Any:
        self._replayed, self._outcome = False, None
        if not self._replay:
            return self._trace(plain_step)
        try:
            self._check_configuration()
            self._interrupt.hold()
            with self._log.collecting(), self._trainer.precision_plugin.train_step_context():
                recording = self._recorder.record(args)
        except Unreplayable as error:
            self._interrupt.release()
            cause, step = error.fresh(), plain_step
        else:
            try:
                return self._launch(recording)
            except Unreplayable as error:
                cause, step = error.fresh(), lambda: self._trace_recording(recording)
                if self._replay == "require":
                    self._engine.abandon(recording)
            except BaseException:
                self._engine.abandon(recording)
                raise
        location = locations.definition(self._module.training_step)
        if self._replay == "require":
            raise refusal(cause, _STEP, location)
        output = self._trace(step)
        # Reported last, so that a step with an error of its own is not also called slow.
        record_fallback(self._report, cause, _STEP, location)
        return output

    def backward(self, loss: Tensor) -> bool:
        """Hand over the gradients of a replayed step. Returns False if `loss` needs a real backward pass."""
        outcome = self._outcome
        if outcome is None or outcome.loss is not loss:
            return False
        self._outcome = None
        self._engine.accumulate(outcome.grads)
        return True

    def after_backward(self) -> None:
        if self._replayed or not self._module.automatic_optimization:
            return
        if lightning_private.is_accumulating(self._trainer):
            self._finish_traced()

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        try:
            check_known(optimizer)
            if hook := hooks.around_update(self._trainer):
                raise Unreplayable("overrides optimizer_step", locations.definition(hook))
        except Unreplayable as cause:
            self._note(cause)
            is_known = False
        else:
            is_known = not kwargs
        if is_known:
            loss = self._step_known(optimizer, closure)
        else:

            def closure_then_hold() -> Any:
                loss = closure()
                self._interrupt.hold()
                return loss

            with unfused(optimizer):
                plugin = self._trainer.precision_plugin
                loss = plugin.optimizer_step(optimizer, self._module, closure_then_hold, **kwargs)
            self._finish_traced()
        return loss

    def _step_known(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        self._fusable = optimizer if lightning_private.is_plain_closure(closure) else None
        self._updated = False
        with torch.enable_grad():
            try:
                loss = closure()
            finally:
                self._fusable = None
            if self._updated:
                self._log.flush(_STEP, self._runtime)
                return loss
            lightning_private.before_optimizer_step(self._module, optimizer)
        self._interrupt.hold()
        if cause := step_known(optimizer, self._planner, self._engine, replay=self._replayed):
            self._note(cause)
            self._replayed = False
        if not self._replayed:
            self._finish_traced()
        return loss

    def _check_configuration(self) -> None:
        if not self._module.automatic_optimization:
            raise Unreplayable("uses manual optimization", remedy="Pass replay=False if that is intended.")
        if self._takes_iterator:
            raise Unreplayable("takes dataloader_iter, and so fetches its own batches")
        if torch.is_anomaly_enabled():
            raise Unreplayable("runs under detect_anomaly=True, which inspects each operation")
        if hook := hooks.before_backward(self._trainer, self._strategy_class):
            raise Unreplayable(
                f"defines {getattr(hook, '__name__', 'a hook')}, which runs between forward and backward",
                locations.definition(hook),
                "Hooks from on_after_backward onwards do not stop replay.",
            )

    def _launch(self, recording: Recording) -> Any:
        """Start the recording's program. Raises Unreplayable before anything has run."""
        objective = self._objective(recording)
        learners = self._engine.learners(recording, objective)
        update = self._fused_update(learners)
        if update:
            for parameter in update.parameters:  # `zero_grad` is about to do this, too late to free the memory.
                parameter.grad = None
        outcome = self._engine.replay(recording, objective, update, self._clipping())
        self._count(replayed=True)
        self._updated = update is not None
        if not update:  # Otherwise no user code comes first, and the host has work to do while the device does.
            self._log.flush(_STEP, self._runtime)
        if outcome.loss is None:
            return recording.result
        self._outcome = outcome
        return lightning_private.FinishedStep(outcome.loss, recording.result)

    def _objective(self, recording: Recording) -> Objective | None:
        result = recording.result
        if result is None or lightning_private.skips_backward(self._trainer):
            return None
        loss = result.get("loss") if isinstance(result, Mapping) else result
        for position, slot in enumerate(recording.slots):
            if slot is loss:
                return Objective(position, self._trainer.accumulate_grad_batches)
        raise Unreplayable("returns a loss that the step did not compute on the device")

    def _fused_update(self, learners: Sequence[Tensor]) -> Update | None:
        """Plan the update now if nothing can come between this point and it. The step's side effects are done."""
        optimizer = self._fusable
        if optimizer is None or not learners or self._trainer.accumulate_grad_batches != 1:
            return None
        if "zero_grad" in vars(optimizer) or hooks.before_update(self._trainer, self._strategy_class):
            return None
        try:
            update = self._planner.plan(optimizer, set(map(id, learners)))
        except Unreplayable:
            return None
        return update if update.parameters else None

    def _clipping(self) -> Clipping | None:
        limit = self._trainer.gradient_clip_val
        if not limit or limit < 0:
            return None
        return Clipping(by_norm=self._trainer.gradient_clip_algorithm in (None, "norm"), limit=float(limit))

    def _trace(self, step: Callable[[], Any]) -> Any:
        self._runtime.cut()
        output = step()
        self._count(replayed=False)
        if output is None or not self._module.automatic_optimization:
            self._finish_traced()
        return output

    def _trace_recording(self, recording: Recording) -> Any:
        self._engine.trace(recording)
        self._log.flush(_STEP, None)
        return recording.result

    def _finish_traced(self) -> None:
        self._runtime.cut()
        lightning_private.fetch_step_values(self._trainer, self._runtime.download)

    def _count(self, replayed: bool) -> None:
        self._replayed = replayed
        if not self._batch_is_counted:  # An optimizer such as LBFGS runs the step many times in one batch.
            self._batch_is_counted = True
            self._report.replayed_steps += replayed
            self._report.traced_steps += not replayed

    def _note(self, cause: Unreplayable) -> None:
        if not self._replay or not self._module.automatic_optimization:
            return
        note = Fallback(cause.reason, cause.location or locations.definition(self._module.configure_optimizers))
        if note not in self._report.notes:
            self._report.notes.append(note)
            rank_zero_info(f"{note.location} {note.reason}, so the optimizer's update is traced at every step.")
