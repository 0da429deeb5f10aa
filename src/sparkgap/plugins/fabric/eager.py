"""The Fabric strategies for Gaudi and TorchTPU. Their arguments are the Trainer's, with `precision` for the plug-in."""

from .. import arguments
from ..accelerator import HPUAccelerator, TorchTPUAccelerator
from ..namespace import FabricDDPStrategy, FabricSingleDeviceStrategy
from ..topology.processes import Processes
from ..topology.shards import Shards
from ..topology.single import OneUnit
from .strategy import LoopStrategy


class SingleHPUStrategy(LoopStrategy, FabricSingleDeviceStrategy):
    """Run a Fabric loop on one Gaudi card."""

    strategy_name, accelerator_class, _topology_class = "single_hpu", HPUAccelerator, OneUnit
    __init__ = arguments.for_fabric(arguments.on_one_unit)


class HPUDDPStrategy(LoopStrategy, FabricDDPStrategy):
    """Run a Fabric loop on several Gaudi cards, with one process for each."""

    strategy_name, accelerator_class, _topology_class = "hpu_ddp", HPUAccelerator, Processes
    starts_processes, __init__ = True, arguments.for_fabric(arguments.on_processes)


class SingleTorchTPUStrategy(LoopStrategy, FabricSingleDeviceStrategy):
    """Run a Fabric loop on one TPU device, through TorchTPU."""

    strategy_name, accelerator_class, _topology_class = "single_torch_tpu", TorchTPUAccelerator, OneUnit
    __init__ = arguments.for_fabric(arguments.on_one_unit)


class TorchTPUDDPStrategy(LoopStrategy, FabricDDPStrategy):
    """Run a Fabric loop on several TPU devices through TorchTPU, with one process for each."""

    strategy_name, accelerator_class, _topology_class = "torch_tpu_ddp", TorchTPUAccelerator, Processes
    starts_processes, __init__ = True, arguments.for_fabric(arguments.on_processes)


class HPUFSDPStrategy(LoopStrategy, FabricDDPStrategy):
    """Run a Fabric loop on several Gaudi cards, each of which holds a part of the model."""

    strategy_name, accelerator_class, _topology_class = "hpu_fsdp", HPUAccelerator, Shards
    starts_processes, __init__ = True, arguments.for_fabric(arguments.on_shards)


class TorchTPUFSDPStrategy(LoopStrategy, FabricDDPStrategy):
    """Run a Fabric loop on several TPU devices through TorchTPU, each of which holds a part of the model."""

    strategy_name, accelerator_class, _topology_class = "torch_tpu_fsdp", TorchTPUAccelerator, Shards
    starts_processes, __init__ = True, arguments.for_fabric(arguments.on_shards)
