"""The Trainer's strategies for Gaudi and TorchTPU."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from sparkgap.cluster import ranks

from ..accelerator import HPUAccelerator, TorchTPUAccelerator
from ..eager import EagerDDP, OnEagerDevice, OneEagerDevice
from ..namespace import (
    Accelerator,
    CheckpointIO,
    ClusterEnvironment,
    DDPStrategy,
    Precision,
    SingleDeviceStrategy,
    pytorch,
)
from .strategy import TrainerStrategy


class EagerSteps(OnEagerDevice, TrainerStrategy):
    """Compiles the module's steps if asked to, and ends a lazy graph after backward, the update and each evaluation."""

    _plugins = pytorch.plugins
    _compiled_steps: dict[str, dict[str, Any]] | None = None

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        output = self._step("training_step", args, kwargs)
        if output is None:
            self._backend.cut()
        return output

    @override
    def post_backward(self, closure_loss: Tensor) -> None:
        super().post_backward(closure_loss)
        self._backend.cut()

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        stock = super().optimizer_step

        def step(hold: Callable[[], None]) -> Any:
            def closure_then_hold() -> Any:
                loss = closure()
                hold()
                return loss

            return stock(optimizer, closure_then_hold, model, **kwargs)

        return self._update(step)

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate("validation_step", args, kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate("test_step", args, kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate("predict_step", args, kwargs)

    def _evaluate(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = self._step(name, args, kwargs)
        self._backend.cut()
        return output

    def _step(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.compile:
            return getattr(super(), name)(*args, **kwargs)
        module: Any = self.lightning_module
        compiled = self._compiled_steps or self._for_this_run("_compiled_steps", {})
        if name not in compiled:
            logging = {method: torch.compiler.disable(getattr(module, method)) for method in ("log", "log_dict")}
            compiled[name] = {name: self._compiled(getattr(module, name)), **logging}
        # For this call alone, so that the module can still be copied and pickled.
        with mock.patch.multiple(module, **compiled[name]):
            return getattr(super(), name)(*args, **kwargs)


class SingleEagerStrategy(OneEagerDevice, EagerSteps, SingleDeviceStrategy):
    def __init__(
        self,
        device: int | str | torch.device | None = None,
        accelerator: Accelerator | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        compile: bool = False,
    ) -> None:
        """
        Args:
            device: Optional, since a process has one device. `Trainer(devices=...)` decides which that is.
            accelerator: By default, the one for this kind of device.
            checkpoint_io: By default, one that writes atomically.
            precision_plugin: By default `Trainer(precision=...)` decides.
            compile: Run the module's steps through `torch.compile`, with the vendor's backend.
        """
        super().__init__(device, accelerator, checkpoint_io, precision_plugin, compile)


class EagerDDPStrategy(EagerDDP, EagerSteps, DDPStrategy):
    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        timeout: timedelta = timedelta(minutes=30),
        compile: bool = False,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            timeout: How long a collective may wait.
            compile: Run the module's steps through `torch.compile`, with the vendor's backend.
            kwargs: For `DistributedDataParallel`, such as `find_unused_parameters`.
        """
        plugins = (cluster_environment, checkpoint_io, precision_plugin)
        super().__init__(accelerator, parallel_devices, *plugins, timeout, compile, **kwargs)

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return self._reduce(super().reduce, tensor, group, reduce_op)

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return ranks.vote(decision, all, self._vote_timeout)


class SingleHPUStrategy(SingleEagerStrategy):
    """Train on one Gaudi card."""

    strategy_name = "single_hpu"
    accelerator_class = HPUAccelerator


class HPUDDPStrategy(EagerDDPStrategy):
    """Train on several Gaudi cards, with one process for each."""

    strategy_name = "hpu_ddp"
    accelerator_class = HPUAccelerator


class SingleTorchTPUStrategy(SingleEagerStrategy):
    """Train on one TPU device, through TorchTPU."""

    strategy_name = "single_torch_tpu"
    accelerator_class = TorchTPUAccelerator


class TorchTPUDDPStrategy(EagerDDPStrategy):
    """Train on several TPU devices through TorchTPU, with one process for each."""

    strategy_name = "torch_tpu_ddp"
    accelerator_class = TorchTPUAccelerator
