"""One training batch, as Lightning's calls to the strategy see it.

Lightning calls `optimizer_step`, which calls a closure, which calls `training_step`, `zero_grad` and `backward`.
A batch takes one of four paths through these:

- whole: `training_step` launches forward, backward and the update as one program, and the closure ends there.
- split: that program ends with the gradients. Hooks then see them, and the update follows.
- pieced: every call does its ordinary work, in which compiled pieces stand for most operators.
- traced: every call does its ordinary work on lazy tensors.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import Self

from sparkgap.cluster.spec import Spec
from sparkgap.core import locations
from sparkgap.replay.capture.calls import Call
from sparkgap.replay.capture.dynamo import frames
from sparkgap.replay.capture.recorder import Recording
from sparkgap.replay.pieces.runner import Pieces
from sparkgap.replay.programs import Objective, Outcome
from sparkgap.replay.session import Session
from sparkgap.replay.step import Intent
from sparkgap.replay.update.clipping import Clipping
from sparkgap.replay.update.optimizers import check_known
from sparkgap.replay.updater import drop_gradients, has_stock_zero_grad
from sparkgap.report.record import Unreplayable
from sparkgap.report.watch import Path

from ..namespace import Trainer
from ..private import closures, logged, loops
from . import hooks
from .module_steps import ModuleStep
from .plain import Stock, then


class TrainingStep(ModuleStep):
    """Runs the training batches of one fit."""

    _may_train = True

    def __init__(self, session: Session, trainer: Trainer) -> None:
        super().__init__(session, trainer, "training_step", trainer.precision_plugin.train_step_context)
        self._updater, self._interrupt = session.updater, session.interrupt
        self._logs = Recording()
        self._own_log = frames.apart(self._log_later)
        self._batch_is_counted = False
        self._replayed = False
        self._outcome: Outcome | None = None
        self._fusable: tuple[Optimizer, closures.Stoppable] | None = None

    @contextmanager
    def attached(self) -> Iterator[Self]:
        trainer = self._trainer
        try:
            with (
                super().attached(),
                closures.accepting_finished_steps(trainer),
                closures.reading_signature_once(trainer),
            ):
                yield self
        finally:
            self._outcome = None

    def upload(self, tensors: Sequence[Tensor], specs: Sequence[Spec]) -> list[Tensor]:
        return (self._updater.planner.upload_beside if self._replayed else self._engine.upload)(tensors, specs)

    def after_upload(self) -> None:
        self._late_log.flush_if_next_is_read()

    def start_batch(self) -> None:
        self._batch_is_counted = False

    def run(self, args: Sequence[Any], kwargs: dict[str, Any], plain_step: Callable[[], Any]) -> Any:
        self._replayed, self._outcome = False, None
        return super().run(args, kwargs, plain_step)

    def backward(self, loss: Tensor, stock: Stock) -> Tensor:
        """Hand over the gradients of a replayed step, or else run a real backward pass."""
        outcome = self._outcome
        if outcome and outcome.loss is loss:
            self._outcome = None
            self._programs.accumulate(outcome.grads)
            loss = self._trainer.precision_plugin.post_backward(loss, self._module)
            self._trainer.strategy.post_backward(loss)
            return loss
        loss = stock()
        if not self._replayed and self._module.automatic_optimization and loops.is_accumulating(self._trainer):
            self._end_traced()
        return loss

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], stock: Stock, options: Any) -> Any:
        if not self._module.automatic_optimization and (pieces := self._pieces()):
            closure = partial(pieces.call, closure)
        cause = self._against_rule(optimizer)
        if not cause and not options:
            return self._step_known(optimizer, closure)
        with self._updater.own_step(optimizer, lambda: self._note_update(cause) if cause else None):
            loss = stock(optimizer, then(closure, self._interrupt.hold), **options)
        self._end_traced()
        return loss

    def _against_rule(self, optimizer: Optimizer) -> Unreplayable | None:
        try:
            check_known(optimizer)
        except Unreplayable as cause:
            return cause.fresh()
        hook = hooks.around_update(self._trainer)
        return Unreplayable("overrides optimizer_step", locations.definition(hook)) if hook else None

    def _step_known(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        stoppable = closures.Stoppable(self._trainer, closure)
        self._fusable = (optimizer, stoppable) if stoppable.is_plain else None
        with torch.enable_grad():
            try:
                loss = stoppable.run()
            finally:
                self._fusable = None
            if stoppable.has_stopped:
                return loss
            closures.before_optimizer_step(self._module, optimizer)
        self._interrupt.hold()
        self._replayed &= self._updater.step(optimizer, self._replayed or bool(self._pieces()), self._note_update)
        if not self._replayed:
            self._end_traced()
        return loss

    def end_batch(self, next_is_batch: Callable[[], bool]) -> None:
        if self._late_log.is_waiting and not next_is_batch():
            self._late_log.flush()
        self._interrupt.release()

    def _check_configuration(self) -> None:
        if not self._module.automatic_optimization:
            raise Unreplayable("uses manual optimization")
        super()._check_configuration()
        if hook := hooks.before_backward(self._trainer):
            raise Unreplayable(
                f"defines {getattr(hook, '__name__', 'a hook')}, which runs between forward and backward",
                locations.definition(hook),
                "Hooks from on_after_backward onwards do not stop replay.",
            )

    def _intent(self, recording: Recording) -> Intent:
        result, trainer = recording.result, self._trainer
        if result is None or closures.skips_backward(trainer):
            return Intent()
        loss = result.get("loss") if isinstance(result, Mapping) else result
        objective = Objective(recording.position_of(loss), trainer.accumulate_grad_batches)
        adds = not self._engine.is_lazy and self._clear_gradients_early()
        optimizer = self._fusable[0] if self._fusable and (adds or objective.divisor == 1) else None
        if optimizer is None or "zero_grad" in vars(optimizer) or hooks.before_update(trainer):
            return Intent(objective, adds=adds)
        limit, by_norm = trainer.gradient_clip_val, trainer.gradient_clip_algorithm in (None, "norm")
        return Intent(objective, optimizer, Clipping(by_norm, float(limit)) if limit and limit > 0 else None, adds)

    def _is_awaited(self, recording: Recording) -> bool:
        trainer, at_once = self._trainer, Recording(calls=self._by_urgency(recording)[0])
        logs_each_step = bool(trainer.loggers) and trainer.log_every_n_steps == 1  # type: ignore[attr-defined]
        return logs_each_step or hooks.take_outputs(trainer) or super()._is_awaited(at_once)

    def _clear_gradients_early(self) -> bool:
        """Do what the `zero_grad` after the step will. Returns whether `.grad` then holds what backward adds to."""
        trainer = self._trainer
        if trainer.fit_loop.epoch_loop.batch_idx % trainer.accumulate_grad_batches:
            return True
        if not all(map(has_stock_zero_grad, trainer.optimizers)):
            return False
        for optimizer in trainer.optimizers:
            drop_gradients(optimizer)
        return True

    def _finish(self, recording: Recording, outcome: Outcome) -> Any:
        self._count("replayed")
        self._perform_or_postpone(recording, outcome.loss if self._engine.is_lazy else None)
        outcome.complete()
        if outcome.loss is None:
            return recording.result
        if outcome.has_updated and self._fusable:
            self._fusable[1].stop_after_step()
            self._programs.accumulate(outcome.grads)
        else:
            self._outcome = outcome
        return closures.FinishedStep(outcome.loss, recording.result)

    def _in_pieces(self, pieces: Pieces, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not self._has_stock_log():
            return super()._in_pieces(pieces, args, kwargs)
        vars(self._module)["log"] = self._own_log
        try:
            return super()._in_pieces(pieces, args, kwargs)
        finally:
            del vars(self._module)["log"]

    def _log_later(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """`self.log` in a step in pieces. As in a whole step, the values are fetched together, when they are read."""
        is_plain = isinstance(value, Tensor | float | int) and not args and not kwargs.get("enable_graph")
        if not is_plain or self._meets_other_ranks(kwargs) or logged.present_hook(self._module) != self._hook:
            return type(self._module).log(self._module, name, value, *args, **kwargs)
        value = value.detach().clone() if isinstance(value, Tensor) else value
        self._logs.calls.append(Call(self._module, "log", (name, value), kwargs, None))
        if not self._late_log.is_waiting:
            self._late_log.postpone(partial(self._perform, self._logs))
        return None

    def _trace(self, step: Callable[[], Any]) -> Any:
        self._late_log.flush()
        output = step()
        is_skipped = output is None and self._module.automatic_optimization and self._pieces()
        self._path = "pieced" if is_skipped else self._session.slower_path()
        self._count(self._path)
        if output is None or not self._module.automatic_optimization:
            self._end_traced()
        return output

    def _count(self, path: Path) -> None:
        self._replayed = path == "replayed"
        if not self._batch_is_counted:  # An optimizer such as LBFGS runs the step many times in one batch.
            self._batch_is_counted = True
            self._watch.count(path, trains=True)

    def _origin_of_optimizer(self) -> str:
        return locations.definition(self._module.configure_optimizers)
