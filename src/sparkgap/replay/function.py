"""Replay a function that does its own backward pass and optimizer step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from sparkgap.core.trees import tensors_in
from sparkgap.replay.capture import effects
from sparkgap.replay.capture.effects import Call
from sparkgap.replay.capture.policy import Policy, StandIn
from sparkgap.replay.capture.recorder import Recording
from sparkgap.replay.programs import Objective, Outcome
from sparkgap.replay.runner import Session, StepRunner
from sparkgap.replay.update.optimizers import Update, check_known
from sparkgap.replay.update.updater import Updater
from sparkgap.report.record import Unreplayable

_OUTSIDE = "Do that before or after the call of the step function."


class LoopPolicy(Policy):
    """Puts off the calls of a plain training loop. What they change must stay out of the step's sight."""

    def __init__(self) -> None:
        self._optimizers: dict[int, Any] = {}

    def attribute(self, owner: Any, name: str) -> StandIn | None:
        if owner is Tensor and name == "grad":
            raise Unreplayable("reads a gradient", remedy=_OUTSIDE)
        if (owner is Tensor and name == "backward") or (isinstance(owner, Module) and name == "zero_grad"):
            return effects.store_later
        if isinstance(owner, Optimizer | LRScheduler):
            optimizer = getattr(owner, "optimizer", owner)
            self._optimizers[id(optimizer)] = optimizer
            stand_ins = {
                "step": effects.update_later,
                "zero_grad": effects.store_later,
                "get_last_lr": effects.call_later,
            }
            if name not in stand_ins:
                raise Unreplayable(f"uses {name} of a {type(owner).__name__}", remedy=_OUTSIDE)
            return stand_ins[name]  # type: ignore[return-value]
        return super().attribute(owner, name)

    def call(self, callee: Any) -> StandIn | None:
        if callee is torch.nn.utils.clip_grad_norm_ or callee is torch.nn.utils.clip_grad_value_:
            return effects.measure_later
        return super().call(callee)

    def check(self, was_read: Callable[[Any], bool], assigned: set[str]) -> None:
        groups = [group for optimizer in self._optimizers.values() for group in optimizer.param_groups]
        self._optimizers.clear()
        if any(map(was_read, groups)):
            raise Unreplayable("uses an optimizer's parameter groups", remedy=_OUTSIDE)
        if "grad" in assigned:
            raise Unreplayable("sets a gradient", remedy="Call optimizer.zero_grad() instead.")


class FunctionRunner(StepRunner):
    """Forward and backward are one program. The update joins them if the step's next call is the optimizer's."""

    def __init__(self, session: Session, function: Callable[..., Any], policy: LoopPolicy, updater: Updater) -> None:
        self.function = function
        super().__init__(session, self, "function", policy)
        self._updater = updater
        self._outcome: Outcome | None = None
        self._fused: Call | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.run(args, kwargs, functools.partial(self.function, *args, **kwargs))
        finally:
            self._outcome = self._fused = None
            self._session.interrupt.release()

    def _loss_of(self, call: Call) -> Any:
        """The tensor that a call differentiates, or None if it is no backward pass."""
        if not isinstance(call.owner, Tensor):
            return None
        if call.args or call.kwargs:
            raise Unreplayable("passes arguments to backward()")
        return call.owner

    def _optimizer_of(self, call: Call) -> Optimizer | None:
        """The optimizer whose own `step` a call stands for, if nothing else goes with it."""
        return call.owner if call.name == "step" and isinstance(call.owner, Optimizer) else None

    def _launch(self, recording: Recording) -> Any:
        calls = recording.calls
        if any(call.name == "step" and any(map(callable, (*call.args, *call.kwargs.values()))) for call in calls):
            raise Unreplayable("passes a closure to an optimizer")
        losses = {index: loss for index, call in enumerate(calls) if (loss := self._loss_of(call)) is not None}
        if len(losses) > 1:
            raise Unreplayable("runs more than one backward pass", remedy="Add the losses, and call backward once.")
        objective = update = None
        for loss in losses.values():
            objective = Objective(recording.position_of(loss))
        learners = self._engine.learners(recording, objective)
        for index in losses:
            update = self._fused_update(calls[:index], calls[index + 1 :], learners)
        self._outcome = self._engine.replay(recording, objective, update)
        self._count(replayed=True, trains=objective is not None)
        return self._perform(recording)

    def _fused_update(self, before: Sequence[Call], after: Sequence[Call], learners: Sequence[Tensor]) -> Update | None:
        """Plan the update now if it comes next, and if this backward pass alone decides its gradients."""
        following = next((call for call in after if not self._runs_on_host(call)), None)
        optimizer = following and self._optimizer_of(following)
        if not optimizer or any(call.name == "step" for call in before):
            return None
        is_zeroed = any(
            call.name == "zero_grad"
            and getattr(call.owner, "optimizer", call.owner) is optimizer
            and not call.args
            and call.kwargs.get("set_to_none", True)
            for call in before
        )
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if not is_zeroed and any(parameter.grad is not None for parameter in parameters):
            return None
        try:
            check_known(optimizer)
            update = self._updater.planner.plan(optimizer, set(map(id, learners)))
        except Unreplayable:
            return None
        if not update.parameters:
            return None
        for parameter in update.parameters:  # `zero_grad` is about to do this, too late to free the memory.
            parameter.grad = None
        self._fused = following
        return update

    def _make(self, call: Call, on_host: bool) -> Any:
        if self._outcome is None:  # The recording was traced after all.
            return super()._make(call, on_host)
        if self._loss_of(call) is not None:
            return self._engine.accumulate(self._outcome.grads)
        if self._fused and call.owner is self._fused.owner and call.name == "step":
            self._fused = None
            return None
        if optimizer := self._optimizer_of(call):
            return self._updater.step(optimizer, replay=True)
        return super()._make(call, on_host)

    def _trace(self, step: Callable[[], Any]) -> Any:
        output = step()
        self._cut_traced(tensors_in(output))
        self._count(replayed=False, trains=torch.is_grad_enabled())
        return output

    def _count(self, replayed: bool, trains: bool) -> None:
        name = f"{'replayed' if replayed else 'traced'}_{'' if trains else 'evaluation_'}steps"
        setattr(self._report, name, getattr(self._report, name) + 1)
