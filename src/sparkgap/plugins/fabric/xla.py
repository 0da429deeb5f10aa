"""The Fabric strategies for XLA devices."""

from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer
from typing_extensions import override

from sparkgap.engines.base import Runtime
from sparkgap.state import placement

from ..namespace import FabricParallelStrategy, FabricSingleDeviceStrategy
from ..spmd import OnXLAMesh, Uploading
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


class XLAStrategy(OnXLAMesh, CuttingStrategy, FabricParallelStrategy):
    """Run a Fabric loop on all XLA devices of a host or a pod.

    The arguments are those of the Trainer's strategy, with `precision` for `precision_plugin`, as Fabric names it.
    """

    @override
    def process_dataloader(self, dataloader: Any) -> Any:
        loader = self._global_loader(dataloader, may_split=True, may_upload=True, is_training=True)
        return Uploading(loader, self._started_mesh()[0])

    @override
    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return tensor

    @override
    def load_checkpoint(
        self, path: str | Path, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        def shard(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            return placement.saved_state_to_device(saved, optimizer, self._start())

        with ExitStack() as stack:
            for value in state.values() if isinstance(state, dict) else [state]:
                if isinstance(value, Optimizer):
                    stack.callback(value.register_load_state_dict_pre_hook(shard).remove)
            return super().load_checkpoint(path, state, strict, weights_only)
