"""`replay(step_function)`, for Fabric and for plain PyTorch."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from sparkgap.core.trees import tensors_in
from sparkgap.replay.capture import effects
from sparkgap.replay.capture.effects import Call
from sparkgap.replay.capture.policy import StandIn
from sparkgap.replay.function import FunctionStep, LoopPolicy
from sparkgap.report.record import Report, Unreplayable

from ..namespace import Fabric
from ..private import wrappers
from .steps import FabricSteps
from .xla import SingleDeviceXLAStrategy

_P = ParamSpec("_P")
_T = TypeVar("_T")
_XLA = SingleDeviceXLAStrategy.accelerator_class.backend


class ReplayedStep(Generic[_P, _T]):
    """A step function that is traced once and then replayed."""

    def __init__(self, function: Callable[_P, _T]) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._steps: FabricSteps | None = None
        self._step: _FabricStep | None = None
        self._own_strategy: SingleDeviceXLAStrategy | None = None

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        steps = None if torch.compiler.is_compiling() else self._find_steps(tensors_in((args, kwargs)))
        if steps is None or steps.is_in_step:
            return self._function(*args, **kwargs)
        if self._step is None or steps is not self._steps:
            self._steps, self._step = steps, _FabricStep(steps, self._function)
        with steps.whole_step():
            return self._step(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., _T]:
        return self if instance is None else functools.partial(self, instance)

    def report(self) -> Report:
        """The report of the strategy that this step runs under."""
        if self._steps is None:
            return Report()
        self._steps.session.watch.update()
        return copy.deepcopy(self._steps.session.watch.report)

    def _find_steps(self, tensors: list[Tensor]) -> FabricSteps | None:
        """Use the latest Fabric on the arguments' device, or else start that device. None means that there is none."""
        device = next((tensor.device for tensor in tensors if tensor.device.type == _XLA.device_type), None)
        if self._steps and self._steps.is_active and device in (None, self._steps.session.engine.device):
            return self._steps
        steps = FabricSteps.latest(device)
        if steps is None and device is not None:
            self._own_strategy = SingleDeviceXLAStrategy(device)
            self._own_strategy.setup_environment()
            steps = FabricSteps.latest(device)
        return steps


def replay(step_function: Callable[_P, _T]) -> ReplayedStep[_P, _T]:
    """Run `step_function` as one compiled program, where that gives the same result, and else trace it and say why.

    The function may hold the forward pass, one backward pass, clipping, and the steps of optimizers and schedulers.
    With no XLA device in use, it is simply called.
    """
    if not callable(step_function):
        raise TypeError(
            f"replay() takes a function, and got {step_function!r}. Write replay(step), not replay(step())."
        )
    return ReplayedStep(step_function)


class _FabricPolicy(LoopPolicy):
    def attribute(self, owner: Any, name: str) -> StandIn | None:
        if isinstance(owner, Fabric):
            stand_ins: dict[str, StandIn] = {
                "backward": effects.store_later,
                "clip_gradients": effects.measure_later,
                **dict.fromkeys(("log", "log_dict", "print"), effects.tell_later),
            }
            return stand_ins.get(name)
        if isinstance(owner, wrappers.FabricModule) and name == "forward":
            return wrappers.forward_without_hooks
        return super().attribute(owner, name)

    def call(self, callee: Any) -> StandIn | None:
        if isinstance(callee, wrappers.FabricModule):
            return wrappers.forward_without_hooks
        return super().call(callee)


class _FabricStep(FunctionStep):
    def __init__(self, steps: FabricSteps, function: Callable[..., Any]) -> None:
        super().__init__(steps.session, function, _FabricPolicy())

    def _loss_of(self, call: Call) -> Any:
        if not (isinstance(call.owner, Fabric) and call.name == "backward"):
            return super()._loss_of(call)
        if len(call.args) != 1 or call.kwargs.keys() - {"model"}:
            raise Unreplayable("passes arguments to backward()")
        return call.args[0]

    def _optimizer_of(self, call: Call) -> Optimizer | None:
        optimizer = super()._optimizer_of(call)
        return optimizer and wrappers.unwrapped_optimizer(optimizer)

    def _runs_on_host(self, call: Call) -> bool:
        return (isinstance(call.owner, Fabric) and call.name in ("log", "log_dict")) or super()._runs_on_host(call)
