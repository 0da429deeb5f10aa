"""The Trainer's strategies for Gaudi and TorchTPU."""

from .. import arguments
from ..accelerator import HPUAccelerator, TorchTPUAccelerator
from ..namespace import DDPStrategy, SingleDeviceStrategy
from ..topology.processes import Processes
from ..topology.shards import Shards
from ..topology.single import OneUnit
from .strategy import TrainerStrategy


class SingleHPUStrategy(TrainerStrategy, SingleDeviceStrategy):
    """Train on one Gaudi card."""

    strategy_name, accelerator_class, _topology_class = "single_hpu", HPUAccelerator, OneUnit
    __init__ = arguments.on_one_unit


class HPUDDPStrategy(TrainerStrategy, DDPStrategy):
    """Train on several Gaudi cards, with one process for each."""

    strategy_name, accelerator_class, _topology_class = "hpu_ddp", HPUAccelerator, Processes
    starts_processes, __init__ = True, arguments.on_processes


class SingleTorchTPUStrategy(TrainerStrategy, SingleDeviceStrategy):
    """Train on one TPU device, through TorchTPU."""

    strategy_name, accelerator_class, _topology_class = "single_torch_tpu", TorchTPUAccelerator, OneUnit
    __init__ = arguments.on_one_unit


class TorchTPUDDPStrategy(TrainerStrategy, DDPStrategy):
    """Train on several TPU devices through TorchTPU, with one process for each."""

    strategy_name, accelerator_class, _topology_class = "torch_tpu_ddp", TorchTPUAccelerator, Processes
    starts_processes, __init__ = True, arguments.on_processes


class HPUFSDPStrategy(TrainerStrategy, DDPStrategy):
    """Train on several Gaudi cards, each of which holds a part of the model."""

    strategy_name, accelerator_class, _topology_class = "hpu_fsdp", HPUAccelerator, Shards
    starts_processes, __init__ = True, arguments.on_shards


class TorchTPUFSDPStrategy(TrainerStrategy, DDPStrategy):
    """Train on several TPU devices through TorchTPU, each of which holds a part of the model."""

    strategy_name, accelerator_class, _topology_class = "torch_tpu_fsdp", TorchTPUAccelerator, Shards
    starts_processes, __init__ = True, arguments.on_shards
