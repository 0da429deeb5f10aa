"""The Trainer's strategies for Gaudi and TorchTPU."""

from datetime import timedelta
from typing import Any

import torch

from ..accelerator import HPUAccelerator, TorchTPUAccelerator
from ..namespace import Accelerator, CheckpointIO, ClusterEnvironment, DDPStrategy, Precision, SingleDeviceStrategy
from ..topology.processes import Processes
from ..topology.single import OneUnit
from .strategy import TrainerStrategy


def _on_one(
    self: Any,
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
    TrainerStrategy.__init__(self, accelerator, checkpoint_io, precision_plugin, {"compile": compile}, device=device)


def _on_several(
    self: Any,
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
    kwargs.update(parallel_devices=parallel_devices, cluster_environment=cluster_environment, timeout=timeout)
    TrainerStrategy.__init__(self, accelerator, checkpoint_io, precision_plugin, {"compile": compile}, **kwargs)


class SingleHPUStrategy(TrainerStrategy, SingleDeviceStrategy):
    """Train on one Gaudi card."""

    strategy_name, accelerator_class, _topology_class = "single_hpu", HPUAccelerator, OneUnit
    __init__ = _on_one


class HPUDDPStrategy(TrainerStrategy, DDPStrategy):
    """Train on several Gaudi cards, with one process for each."""

    strategy_name, accelerator_class, _topology_class = "hpu_ddp", HPUAccelerator, Processes
    starts_processes, __init__ = True, _on_several


class SingleTorchTPUStrategy(TrainerStrategy, SingleDeviceStrategy):
    """Train on one TPU device, through TorchTPU."""

    strategy_name, accelerator_class, _topology_class = "single_torch_tpu", TorchTPUAccelerator, OneUnit
    __init__ = _on_one


class TorchTPUDDPStrategy(TrainerStrategy, DDPStrategy):
    """Train on several TPU devices through TorchTPU, with one process for each."""

    strategy_name, accelerator_class, _topology_class = "torch_tpu_ddp", TorchTPUAccelerator, Processes
    starts_processes, __init__ = True, _on_several
