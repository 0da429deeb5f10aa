"""Replay a function that does its own backward pass and optimizer step."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from sparkgap.core.trees import leaves
from sparkgap.replay.capture import effects
from sparkgap.replay.capture.calls import Call, is_on_result, keeps_or_shows, log_column
from sparkgap.replay.capture.policy import Policy, StandIn
from sparkgap.replay.capture.recorder import Recording
from sparkgap.replay.metrics import is_metric
from sparkgap.replay.programs import Objective, Outcome
from sparkgap.replay.session import Session
from sparkgap.replay.step import Intent, Step
from sparkgap.replay.update.clipping import Clipping
from sparkgap.replay.updater import has_stock_zero_grad, parameters_of
from sparkgap.report.record import Unreplayable

from ..namespace import Fabric, FabricDDPStrategy
from ..private import wrappers
from . import clipping, precision

_OUTSIDE = "Do that before or after the call of the step function."
_OF_FABRIC: dict[str, StandIn] = {
    "autocast": precision.autocast_without_hooks,
    "backward": effects.store_later,
    "clip_gradients": effects.measure_later,
    "print": effects.print_later,
    **dict.fromkeys(("log", "log_dict"), effects.log_later),
}


def _forward_of(wrapper: Any) -> StandIn:
    _check_precision(wrappers.precision_and_module(wrapper)[0])
    return precision.forward_without_hooks


def _check_precision(plugin: Any) -> None:
    if not precision.is_stock(plugin):
        raise Unreplayable(f"runs under {type(plugin).__name__}, which converts tensors in a way of its own")


class LoopPolicy(Policy):
    """Puts off the calls of a plain training loop. What they change must stay out of the step's sight."""

    def __init__(self) -> None:
        self._optimizers: dict[int, Any] = {}

    def attribute(self, owner: Any, name: str) -> StandIn | None:
        if isinstance(owner, Fabric):
            if name == "no_backward_sync" and isinstance(owner.strategy, FabricDDPStrategy):
                raise Unreplayable("uses no_backward_sync", remedy="Put that around the call of the step function.")
            if name == "autocast":
                _check_precision(owner.strategy.precision)
            return _OF_FABRIC.get(name)
        if isinstance(owner, wrappers.FabricModule) and name == "forward":
            return _forward_of(owner)
        if isinstance(owner, wrappers.FabricModule) and name in ("train", "eval"):
            return wrappers.switch_mode
        if owner is Tensor and name in ("grad", "_grad"):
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
        if isinstance(callee, wrappers.FabricModule):
            return _forward_of(callee)
        if clipping.is_function(callee):
            return effects.measure_later
        return super().call(callee)

    def check(self, was_read: Callable[[Any], bool], assigned: set[str]) -> None:
        groups = [group for optimizer in self._optimizers.values() for group in optimizer.param_groups]
        self._optimizers.clear()
        super().check(was_read, assigned)
        if any(map(was_read, groups)):
            raise Unreplayable("uses an optimizer's parameter groups", remedy=_OUTSIDE)
        if "grad" in assigned:
            raise Unreplayable("sets a gradient", remedy="Call optimizer.zero_grad() instead.")


class FunctionStep(Step):
    """Forward and backward are one program. Clipping and the update join them if those are the step's next calls."""

    def __init__(self, session: Session, function: Callable[..., Any], may_wait: bool) -> None:
        """`may_wait` lets metric objects be fed after the step has returned."""
        self.function, self._may_wait = function, may_wait
        super().__init__(session, self, "function", LoopPolicy())
        self._outcome: Outcome | None = None
        self._first_clipping: Clipping | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.run(args, kwargs, functools.partial(self.function, *args, **kwargs))
        finally:
            self._outcome = None
            self._session.interrupt.release()

    def _loss_of(self, call: Call) -> Any:
        """The tensor that a call differentiates, or None if it is no backward pass."""
        is_fabrics = isinstance(call.owner, Fabric) and call.name == "backward"
        if not is_fabrics and not isinstance(call.owner, Tensor):
            return None
        operands = call.args if is_fabrics else (call.owner, *call.args)
        if len(operands) != 1 or call.kwargs.keys() - {"model"}:
            raise Unreplayable("passes arguments to backward()")
        return operands[0]

    def _optimizer_of(self, call: Call) -> Optimizer | None:
        """The optimizer whose own `step` a call stands for, if nothing else goes with it."""
        is_step = call.name == "step" and isinstance(call.owner, Optimizer)
        return wrappers.unwrapped_optimizer(call.owner) if is_step else None

    def _runs_on_host(self, call: Call) -> bool:
        is_log = isinstance(call.owner, Fabric) and call.name in ("log", "log_dict", effects.COLUMN)
        return is_log or super()._runs_on_host(call)

    def _is_aside(self, call: Call) -> bool:
        """Whether a call cannot tell if the update has been made."""
        return self._runs_on_host(call) or is_on_result(call) or keeps_or_shows(call)

    def _intent(self, recording: Recording) -> Intent:
        calls = recording.calls
        if any(call.name == "step" and any(map(callable, (*call.args, *call.kwargs.values()))) for call in calls):
            raise Unreplayable("passes a closure to an optimizer")
        losses = [(index, loss) for index, call in enumerate(calls) if (loss := self._loss_of(call)) is not None]
        if len(losses) > 1:
            raise Unreplayable("runs more than one backward pass", remedy="Add the losses, and call backward once.")
        if not losses:
            return Intent()
        ((index, loss),) = losses
        objective, before = Objective(recording.position_of(loss)), calls[:index]
        if any(call.name == "step" or clipping.is_clipping(call) for call in before):
            return Intent(objective)
        optimizer, clips = self._next_update([call for call in calls[index + 1 :] if not self._is_aside(call)])
        zeroing = [call for call in before if call.name == "zero_grad"]
        if not self._engine.is_lazy and all(map(_drops_gradients, zeroing)):
            for call in zeroing:  # The program adds to what they leave.
                call.make()
            return Intent(objective, optimizer, clips, adds=True)
        if optimizer is None:
            return Intent(objective)
        is_zeroed = any(_drops_gradients(call) and _unwrapped(call.owner) is optimizer for call in zeroing)
        is_fresh = is_zeroed or all(parameter.grad is None for parameter in parameters_of(optimizer))
        return Intent(objective, optimizer, clips) if is_fresh else Intent(objective)

    def _next_update(self, calls: list[Call]) -> tuple[Optimizer | None, Clipping | None]:
        """The optimizer that steps right after the backward pass, or after clipping alone."""
        clips = bool(calls) and clipping.is_clipping(calls[0])
        optimizer = self._optimizer_of(calls[clips]) if len(calls) > clips else None
        if optimizer is None or not clips:
            return optimizer, None
        found = clipping.within_program(calls[0], optimizer)
        self._first_clipping = self._first_clipping or found
        # A limit that follows a schedule would compile the step for each value.
        return (optimizer, found) if found and found == self._first_clipping else (None, None)

    def _finish(self, recording: Recording, outcome: Outcome) -> Any:
        self._outcome = outcome
        late = [call for call in recording.calls if is_metric(call.owner)]
        if not self._can_wait(late, recording):
            return super()._finish(recording, outcome)
        recording.calls = [call for call in recording.calls if not is_metric(call.owner)]
        result = super()._finish(recording, outcome)
        self._for_later(late)
        return result

    def _can_wait(self, fed: list[Call], recording: Recording) -> bool:
        """Whether only these calls of metrics would have the host wait, and the step makes no use of their results."""
        calls = recording.calls
        if not fed or not self._may_wait or not all(map(self._runs_on_host, fed)):
            return False
        if sum(map(self._runs_on_host, calls)) > len(fed):
            return False
        results = {id(call.result) for call in fed if call.result is not None}
        kept = leaves((recording.result, [(call.args, call.kwargs) for call in calls]), is_metric)
        given = leaves([(call.args, call.kwargs) for call in fed])
        return results.isdisjoint(map(id, kept)) and set(map(type, given)).isdisjoint(effects.RESULTS)

    def _make(self, call: Call, on_host: bool) -> Any:
        if call.name == effects.COLUMN:
            return log_column(call.owner, *call.args)
        outcome = self._outcome
        if outcome is None:  # The recording was traced after all.
            return super()._make(call, on_host)
        if self._loss_of(call) is not None:
            outcome.complete()
            return self._programs.accumulate(outcome.grads)
        if outcome.has_updated and clipping.is_clipping(call):
            return outcome.norm
        optimizer = self._optimizer_of(call)
        if optimizer is None:
            return super()._make(call, on_host)
        if not outcome.has_updated:  # Otherwise this is the step that the program has taken.
            self._session.updater.step(optimizer, True, self._note_update)
        outcome.has_updated = False
        return None


def _drops_gradients(call: Call) -> bool:
    return not call.args and call.kwargs.get("set_to_none", True) is True and has_stock_zero_grad(call.owner)


def _unwrapped(optimizer: Any) -> Any:
    return getattr(optimizer, "optimizer", optimizer)
