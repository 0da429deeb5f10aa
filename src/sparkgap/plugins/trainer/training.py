"""One training batch, as Lightning's calls to the strategy see it.

Lightning calls `optimizer_step`, which calls a closure, which calls `training_step`, `zero_grad` and `backward`.
A batch takes one of three paths through these:

- whole: `training_step` launches forward, backward and the update as one program, and the closure ends there.
- split: that program ends with the gradients. Hooks then see them, and the update follows.
- traced: every call does its ordinary work on lazy tensors.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sparkgap.core import locations
from sparkgap.core.trees import tensors_in
from sparkgap.replay.capture.effects import Call
from sparkgap.replay.capture.recorder import Recording
from sparkgap.replay.programs import Objective, Outcome
from sparkgap.replay.runner import Session
from sparkgap.replay.update.clipping import Clipping
from sparkgap.replay.update.optimizers import Update, check_known
from sparkgap.replay.update.updater import Updater, unfused
from sparkgap.report.record import Fallback, Unreplayable

from .. import lightning_private
from ..namespace import Trainer, rank_zero_info
from . import hooks
from .late_log import LateLog
from .module_steps import ModuleSteps


class TrainingSteps(ModuleSteps):
    """Runs the training batches of one fit."""

    def __init__(self, session: Session, trainer: Trainer, strategy_class: type) -> None:
        super().__init__(session, trainer, "training_step", trainer.precision_plugin.train_step_context)
        self._strategy_class = strategy_class
        self._updater = Updater(session.runtime, session.watch)
        self._interrupt = session.interrupt
        self._late_log = LateLog(trainer)
        self._batch_is_counted = False
        self._replayed = False
        self._outcome: Outcome | None = None
        self._fusable: tuple[Optimizer, lightning_private.Stoppable] | None = None

    @contextmanager
    def attached(self) -> Iterator["TrainingSteps"]:
        try:
            with (
                lightning_private.accepting_finished_steps(self._trainer),
                lightning_private.reading_signature_once(self._trainer),
                self._late_log.installed(),
            ):
                yield self
        finally:
            self._outcome = None
            self._updater.release()
            self.release()

    def forecast(self) -> list[Tensor]:
        return self._updater.planner.forecast() if self._replayed else []

    def after_upload(self) -> None:
        self._late_log.flush_if_next_is_read()

    def start_batch(self) -> None:
        self._batch_is_counted = False

    def training_step(self, args: Sequence[Any], kwargs: dict[str, Any], plain_step: Callable[[], Any]) -> Any:
        self._replayed, self._outcome = False, None
        return self.run(args, kwargs, plain_step)

    def backward(self, loss: Tensor) -> bool:
        """Hand over the gradients of a replayed step. Returns False if `loss` needs a real backward pass."""
        outcome = self._outcome
        if outcome is None or outcome.loss is not loss:
            self._traced_results.append(loss)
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
        stoppable = lightning_private.Stoppable(self._trainer, closure)
        self._fusable = (optimizer, stoppable) if stoppable.is_plain else None
        with torch.enable_grad():
            try:
                loss = stoppable.run()
            finally:
                self._fusable = None
            if stoppable.has_stopped:
                return loss
            lightning_private.before_optimizer_step(self._module, optimizer)
        self._interrupt.hold()
        if cause := self._updater.step(optimizer, replay=self._replayed):
            self._note(cause)
            self._replayed = False
        if not self._replayed:
            self._finish_traced()
        return loss

    def end_batch(self, next_is_batch: Callable[[], bool]) -> None:
        if self._late_log.is_waiting and not next_is_batch():
            self._late_log.flush()
        self._interrupt.release()

    def _check_configuration(self) -> None:
        if not self._module.automatic_optimization:
            raise Unreplayable("uses manual optimization", remedy="Pass replay=False if that is intended.")
        super()._check_configuration()
        if hook := hooks.before_backward(self._trainer, self._strategy_class):
            raise Unreplayable(
                f"defines {getattr(hook, '__name__', 'a hook')}, which runs between forward and backward",
                locations.definition(hook),
                "Hooks from on_after_backward onwards do not stop replay.",
            )

    def _launch(self, recording: Recording) -> Any:
        objective = self._objective(recording)
        learners = self._engine.learners(recording, objective)
        update = self._fused_update(learners)
        if update:
            _drop_gradients(update.optimizer)  # Before the launch, to free their memory.
        outcome = self._engine.replay(recording, objective, update, self._clipping())
        self._count(replayed=True)
        self._late_log.flush()  # The step before is logged while the device works on this one.
        self._perform_or_postpone(recording, outcome.loss)
        if outcome.loss is None:
            return recording.result
        if update and self._fusable:
            self._fusable[1].stop_after_step()
            self._engine.accumulate(outcome.grads)
        else:
            self._outcome = outcome
        return lightning_private.FinishedStep(outcome.loss, recording.result)

    def _perform_or_postpone(self, recording: Recording, loss: Tensor | None) -> None:
        """Waiting for logged values now would leave the host idle while the device works."""
        logs = [call for call in recording.calls if not _grows_list(call)]
        if not logs or not all(map(self._logs_plain_values, logs)):
            self._perform(recording)
            return
        for call in filter(_grows_list, recording.calls):
            call.make()
        recording.calls = logs
        logged = tensors_in([call.args for call in logs])
        self._runtime.expect_reads([t for t in (*logged, loss) if t is not None and not t.is_cpu])
        self._late_log.postpone(lambda: self._perform(recording))

    def _logs_plain_values(self, call: Call) -> bool:
        """A metric object that is logged would be read later than the step meant."""
        if not self._is_log(call) or not call.args:
            return False
        values = call.args[0].values() if type(call.args[0]) is dict else call.args[1:2]
        return bool(values) and all(isinstance(value, Tensor | float | int) for value in values)

    def _objective(self, recording: Recording) -> Objective | None:
        result = recording.result
        if result is None or lightning_private.skips_backward(self._trainer):
            return None
        loss = result.get("loss") if isinstance(result, Mapping) else result
        return Objective(recording.position_of(loss), self._trainer.accumulate_grad_batches)

    def _fused_update(self, learners: Sequence[Tensor]) -> Update | None:
        """Plan the update now if nothing can come between this point and it. The step's side effects are done."""
        if self._fusable is None or not learners or self._trainer.accumulate_grad_batches != 1:
            return None
        optimizer, _ = self._fusable
        if "zero_grad" in vars(optimizer) or hooks.before_update(self._trainer, self._strategy_class):
            return None
        try:
            update = self._updater.planner.plan(optimizer, set(map(id, learners)))
        except Unreplayable:
            return None
        return update if update.parameters else None

    def _clipping(self) -> Clipping | None:
        limit = self._trainer.gradient_clip_val
        if not limit or limit < 0:
            return None
        return Clipping(by_norm=self._trainer.gradient_clip_algorithm in (None, "norm"), limit=float(limit))

    def _trace(self, step: Callable[[], Any]) -> Any:
        self._late_log.flush()
        output = self._call_traced(step)
        self._count(replayed=False)
        if output is None or not self._module.automatic_optimization:
            self._finish_traced()
        return output

    def _count(self, replayed: bool) -> None:
        self._replayed = replayed
        if not self._batch_is_counted:  # An optimizer such as LBFGS runs the step many times in one batch.
            self._batch_is_counted = True
            self._report.replayed_steps += replayed
            self._report.traced_steps += not replayed

    def _note(self, cause: Unreplayable) -> None:
        if not self._session.mode or not self._module.automatic_optimization:
            return
        note = Fallback(cause.reason, cause.location or locations.definition(self._module.configure_optimizers))
        if note not in self._report.notes:
            self._report.notes.append(note)
            rank_zero_info(f"{note.location} {note.reason}, so the optimizer's update is traced at every step.")


def _grows_list(call: Call) -> bool:
    return type(call.owner) is list


def _drop_gradients(optimizer: Optimizer) -> None:
    """What `zero_grad` does, without its profiling and its guard against Dynamo, which take longer."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None
