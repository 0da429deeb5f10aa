"""What Fabric's strategies have in common: placement and checkpoints."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from typing_extensions import override

from sparkgap.state import placement, random_state

from .. import lightning_private
from ..namespace import FOR_FABRIC, FabricPrecision, FabricStrategy
from ..strategy import DeviceStrategy


class LoopStrategy(DeviceStrategy, FabricStrategy):
    exported_by = (FOR_FABRIC,)
    _precision_attribute = "precision"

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
    def module_to_device(self, module: Module) -> None:
        self._place(module)

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        # State that was loaded or built before `setup` is still on the host.
        for parameter, state in optimizer.state.items():
            placement.state_to_device(state, parameter, self._start())
        return optimizer

    @override
    def save_checkpoint(
        self,
        path: str | Path,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        if self._device:
            self._device.cut()  # Work that is waiting may draw random numbers.
        checkpoint = lightning_private.fabric_checkpoint(self, state, filter)
        if _is_resumable(state):
            checkpoint[random_state.KEY] = random_state.combine(self._of_all_ranks(random_state.capture(self._device)))
        self._write(checkpoint, path, storage_options)

    @override
    def load_checkpoint(
        self, path: str | Path, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        remainder = super().load_checkpoint(path, state, strict, weights_only)
        if self._device:
            self._device.cut()
        place = self.global_rank, self.world_size  # type: ignore[attr-defined]
        if _is_resumable(state) and (entry := random_state.read(remainder, *place)):
            random_state.restore(entry, self._start())
        if state:
            remainder.pop(random_state.KEY, None)
        return remainder

    @override
    def teardown(self) -> None:
        try:
            super().teardown()
        finally:
            self._stop()


def _is_resumable(state: Any) -> bool:
    """Weights alone are saved as they are, so that any `load_state_dict` accepts the file."""
    return isinstance(state, dict) and any(isinstance(value, Optimizer) for value in state.values())
