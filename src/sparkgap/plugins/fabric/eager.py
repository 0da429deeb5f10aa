"""The Fabric strategies for Gaudi and TorchTPU. Their arguments are the Trainer's, with `precision` for the plug-in."""

from datetime import timedelta
from typing import Any

import torch

from ..accelerator import HPUAccelerator, TorchTPUAccelerator
from ..namespace import (
    CheckpointIO,
    ClusterEnvironment,
    FabricAccelerator,
    FabricDDPStrategy,
    FabricSingleDeviceStrategy,
)
from ..topology.processes import Processes
from ..topology.single import OneUnit
from .strategy import LoopStrategy


def _on_one(
    self: Any,
    device: int | str | torch.device | None = None,
    accelerator: FabricAccelerator | None = None,
    checkpoint_io: CheckpointIO | None = None,
    precision: Any = None,
    compile: bool = False,
) -> None:
    LoopStrategy.__init__(self, accelerator, checkpoint_io, precision, {"compile": compile}, device=device)


def _on_several(
    self: Any,
    accelerator: FabricAccelerator | None = None,
    parallel_devices: list[torch.device] | None = None,
    cluster_environment: ClusterEnvironment | None = None,
    checkpoint_io: CheckpointIO | None = None,
    precision: Any = None,
    timeout: timedelta = timedelta(minutes=30),
    compile: bool = False,
    **kwargs: Any,
) -> None:
    kwargs.update(parallel_devices=parallel_devices, cluster_environment=cluster_environment, timeout=timeout)
    LoopStrategy.__init__(self, accelerator, checkpoint_io, precision, {"compile": compile}, **kwargs)


class SingleHPUStrategy(LoopStrategy, FabricSingleDeviceStrategy):
    """Run a Fabric loop on one Gaudi card."""

    strategy_name, accelerator_class, _topology_class = "single_hpu", HPUAccelerator, OneUnit
    __init__ = _on_one


class HPUDDPStrategy(LoopStrategy, FabricDDPStrategy):
    """Run a Fabric loop on several Gaudi cards, with one process for each."""

    strategy_name, accelerator_class, _topology_class = "hpu_ddp", HPUAccelerator, Processes
    starts_processes, __init__ = True, _on_several


class SingleTorchTPUStrategy(LoopStrategy, FabricSingleDeviceStrategy):
    """Run a Fabric loop on one TPU device, through TorchTPU."""

    strategy_name, accelerator_class, _topology_class = "single_torch_tpu", TorchTPUAccelerator, OneUnit
    __init__ = _on_one


class TorchTPUDDPStrategy(LoopStrategy, FabricDDPStrategy):
    """Run a Fabric loop on several TPU devices through TorchTPU, with one process for each."""

    strategy_name, accelerator_class, _topology_class = "torch_tpu_ddp", TorchTPUAccelerator, Processes
    starts_processes, __init__ = True, _on_several
