"""The Fabric strategies for XLA devices."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch.nn import Module
from typing_extensions import override

from sparkgap.backends.base import Runtime

from ..namespace import FabricSingleDeviceStrategy
from ..xla import OneXLADevice, OnXLA
from .precision import XLAPrecision
from .steps import FabricSteps
from .strategy import LoopStrategy


class CuttingStrategy(OnXLA, LoopStrategy):
    """Ends the graph after each step of the user's loop."""

    _precision_class = XLAPrecision
    _steps: FabricSteps | None = None

    @override
    def tensor_init_context(self) -> AbstractContextManager[Any]:
        self._started_session().runtime.follow_host_seed()
        return super().tensor_init_context()

    @override
    def setup_module(self, module: Module) -> Module:
        self._start()
        assert self._steps and isinstance(self.precision, XLAPrecision)
        self.precision.steps = self._steps
        return module

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        self._start()
        assert self._steps
        plain_step = partial(super().optimizer_step, optimizer, **kwargs)
        return self._steps.optimizer_step(optimizer, plain_step, has_closure=bool(kwargs))

    @override
    def _open(self) -> Runtime:
        runtime = super()._open()
        assert self._session
        self._cleanup.callback(self._for_this_run("_steps", FabricSteps(self._session)).release)
        return runtime


class SingleDeviceXLAStrategy(OneXLADevice, CuttingStrategy, FabricSingleDeviceStrategy):
    """Run a Fabric loop on one XLA device.

    The arguments are those of the Trainer's strategy, with `precision` for `precision_plugin`, as Fabric names it.
    """
