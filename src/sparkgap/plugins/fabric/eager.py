"""The Fabric strategies for Gaudi and TorchTPU. Their arguments are the Trainer's, with `precision` for the plug-in."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.nn import Module
from typing_extensions import override

from sparkgap.backends.eager import EagerBackend

from ..accelerator import HPUAccelerator, TorchTPUAccelerator
from ..eager import EagerDDP, OnEagerDevice, OneEagerDevice
from ..namespace import FabricDDPStrategy, FabricSingleDeviceStrategy, fabric
from .strategy import LoopStrategy


class EagerLoop(OnEagerDevice, LoopStrategy):
    """Compiles modules if asked to, and ends a lazy graph before each forward pass and around each update."""

    _plugins = fabric.plugins

    @override
    def setup_module(self, module: Module) -> Any:
        self._start()
        if self._backend.is_lazy():
            # Overriding `backward` instead would make Fabric refuse a plain `loss.backward()`.
            self._cleanup.callback(module.register_forward_pre_hook(partial(_cut, self._backend)).remove)
        module = super().setup_module(module)
        return self._compiled(module) if self.compile else module

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        stock = super().optimizer_step

        def step(hold: Callable[[], None]) -> Any:
            hold()
            self._backend.cut()
            return stock(optimizer, **kwargs)

        return self._update(step)


def _cut(backend: EagerBackend, *_: Any) -> None:
    backend.cut()


class SingleEagerStrategy(OneEagerDevice, EagerLoop, FabricSingleDeviceStrategy):
    pass


class EagerDDPStrategy(EagerDDP, EagerLoop, FabricDDPStrategy):
    @override
    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return self._reduce(super().all_reduce, tensor, group, reduce_op)


class SingleHPUStrategy(SingleEagerStrategy):
    """Run a Fabric loop on one Gaudi card."""

    strategy_name = "single_hpu"
    accelerator_class = HPUAccelerator


class HPUDDPStrategy(EagerDDPStrategy):
    """Run a Fabric loop on several Gaudi cards, with one process for each."""

    strategy_name = "hpu_ddp"
    accelerator_class = HPUAccelerator


class SingleTorchTPUStrategy(SingleEagerStrategy):
    """Run a Fabric loop on one TPU device, through TorchTPU."""

    strategy_name = "single_torch_tpu"
    accelerator_class = TorchTPUAccelerator


class TorchTPUDDPStrategy(EagerDDPStrategy):
    """Run a Fabric loop on several TPU devices through TorchTPU, with one process for each."""

    strategy_name = "torch_tpu_ddp"
    accelerator_class = TorchTPUAccelerator
