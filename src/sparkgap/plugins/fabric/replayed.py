"""`replay(step_function)`, for Fabric and for plain PyTorch."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from sparkgap.core.trees import tensors_in
from sparkgap.report.record import Report

from .function import FunctionStep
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
        self._step: FunctionStep | None = None
        self._own_strategy: SingleDeviceXLAStrategy | None = None

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        steps = None if torch.compiler.is_dynamo_compiling() else self._find_steps(tensors_in((args, kwargs)))
        if steps is None or steps.is_in_step:
            return self._function(*args, **kwargs)
        if self._step is None or steps is not self._steps:
            self._steps, self._step = steps, FunctionStep(steps.session, self._function, steps.is_one_host)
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
        device = next((tensor.device for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)), None)
        if self._steps and self._steps.is_active and device in (None, self._steps.session.engine.device):
            return self._steps
        steps = FabricSteps.latest(device)
        if steps is None and device is not None and device.type in _XLA.tensor_types:
            self._own_strategy = SingleDeviceXLAStrategy(device)
            self._own_strategy.setup_environment()
            steps = FabricSteps.latest(device)
        return steps


def replay(step_function: Callable[_P, _T]) -> ReplayedStep[_P, _T]:
    """Run `step_function` as one compiled program, where that gives the same result, and else trace it and say why.

    The function may hold the forward pass, one backward pass, clipping, and the steps of optimizers and schedulers.
    With no XLA device in use, and no strategy that was given `replay=`, it is simply called.
    """
    if not callable(step_function):
        raise TypeError(
            f"replay() takes a function, and got {step_function!r}. Write replay(step), not replay(step())."
        )
    return ReplayedStep(step_function)
