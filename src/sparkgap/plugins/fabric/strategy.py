"""The Fabric strategy for one XLA device."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from typing_extensions import override

from sparkgap.replay.runner import Session

from .. import lightning_private, placement, random_state
from ..namespace import FOR_FABRIC, FabricPrecision, FabricSingleDeviceStrategy
from ..one_device import OneDevice
from .precision import XLAPrecision
from .steps import FabricSteps


class SingleDeviceXLAStrategy(OneDevice, FabricSingleDeviceStrategy):
    """Run a Fabric loop on one XLA device.

    The arguments are those of the Trainer's strategy, with `precision` for `precision_plugin`, as Fabric names it.
    """

    exported_by = (FOR_FABRIC,)
    _precision_class = XLAPrecision
    _steps: FabricSteps | None = None

    @property
    @override
    def precision(self) -> FabricPrecision:
        return self._precision or self._flag_precision

    @precision.setter
    def precision(self, plugin: FabricPrecision | None) -> None:
        self._precision = self._precision_to_hold(plugin, self._precision)

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        self._start()

    @override
    def module_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[Any]:
        # Weights are drawn on the host, so that a seed gives the same model as on the CPU.
        stack = ExitStack()
        stack.enter_context(super().module_init_context(empty_init))
        stack.enter_context(torch.device("cpu"))
        return stack

    @override
    def tensor_init_context(self) -> AbstractContextManager[Any]:
        self._start().runtime.follow_host_seed()
        return super().tensor_init_context()

    @override
    def module_to_device(self, module: Module) -> None:
        placement.to_device(module, self._start().runtime)

    @override
    def setup_module(self, module: Module) -> Module:
        self._start()
        assert self._steps and isinstance(self.precision, XLAPrecision)
        self.precision.steps = self._steps
        return module

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        # State that was loaded or built before `setup` is still on the host.
        placement.state_to_device(optimizer, self._start().runtime)
        return optimizer

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        self._start()
        assert self._steps
        plain_step = partial(super().optimizer_step, optimizer, **kwargs)
        return self._steps.optimizer_step(optimizer, plain_step, has_closure=bool(kwargs))

    @override
    def save_checkpoint(
        self,
        path: str | Path,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        checkpoint = self._on_host(lightning_private.fabric_checkpoint(self, state, filter))
        if _is_resumable(state):
            checkpoint[random_state.KEY] = random_state.capture()
        self.checkpoint_io.save_checkpoint(checkpoint, path, storage_options)

    @override
    def load_checkpoint(
        self, path: str | Path, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        remainder = super().load_checkpoint(path, state, strict, weights_only)
        if self._runtime:
            self._runtime.cut()
        if _is_resumable(state) and (entry := random_state.read(remainder)):
            random_state.restore(entry)
        if state:
            remainder.pop(random_state.KEY, None)
        return remainder

    @override
    def teardown(self) -> None:
        try:
            super().teardown()
        finally:
            self._steps = None
            self._stop()

    @override
    def _start(self) -> Session:
        session = super()._start()
        if self._steps is None:
            self._steps = FabricSteps(session)
            self._cleanup.callback(self._steps.release)
        return session


def auto_strategy() -> SingleDeviceXLAStrategy | str:
    """The strategy for the chip that is attached, or `"auto"`, which leaves the choice to Fabric."""
    return SingleDeviceXLAStrategy._for_attached_chip() or "auto"


def _is_resumable(state: Any) -> bool:
    """Weights alone are saved as they are, so that any `load_state_dict` accepts the file."""
    return isinstance(state, dict) and any(isinstance(value, Optimizer) for value in state.values())
