"""What Fabric's strategies have in common: placement and checkpoints."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.nn import Module
from torch.optim import Optimizer
from typing_extensions import override

from sparkgap.state import agreement, optimizer_state, placement, random_state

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
        read, entry = partial(self._read, path, weights_only), None
        if _is_resumable(state):
            checkpoint = agreement.resume_alike(self._of_all_ranks, path, read)
            entry = random_state.read(checkpoint, self.global_rank, self.world_size, path)  # type: ignore[attr-defined]
        elif isinstance(state, Module | Optimizer):  # `load_raw` may be called on one rank alone.
            checkpoint = read()
        else:
            checkpoint, _ = agreement.together(self._of_all_ranks, read)
        values = state.values() if isinstance(state, dict) else [state]
        with (
            # Lightning reads and applies in one method, and the ranks have to agree in between.
            mock.patch.object(self, "_checkpoint_io", SimpleNamespace(load_checkpoint=lambda *_, **__: checkpoint)),
            optimizer_state.checking([value for value in values if isinstance(value, Optimizer)], path),
        ):
            remainder = super().load_checkpoint(path, state, strict, weights_only)
        if self._device:
            self._device.cut()
        if entry:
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
