"""The Trainer's strategies for XLA devices."""

from typing import Any

from .. import arguments
from ..accelerator import XLAAccelerator
from ..namespace import ParallelStrategy, SingleDeviceStrategy
from ..topology.mesh import Mesh, host_count, host_index
from ..topology.single import OneOfHost
from .precision import XLAPrecision
from .strategy import TrainerStrategy


class SingleDeviceXLAStrategy(TrainerStrategy, SingleDeviceStrategy):
    """Train on one XLA device, replaying the training step as one compiled program."""

    strategy_name, _topology_class = "single_xla", OneOfHost
    accelerator_class, _precision_class = XLAAccelerator, XLAPrecision
    __init__ = arguments.on_one_of_host


class XLAStrategy(TrainerStrategy, ParallelStrategy):
    """Train on all XLA devices of a host or a pod, with the results of one device on the global batch."""

    strategy_name, _topology_class = "xla", Mesh
    accelerator_class, _precision_class = XLAAccelerator, XLAPrecision
    global_rank, node_rank, local_rank, world_size, num_nodes = host_index, host_index, 0, host_count, 1
    # Otherwise Lightning would add a sampler that repeats samples to make the hosts' parts equal.
    is_distributed = False
    distributed_sampler_kwargs: Any = None
    __init__ = arguments.on_mesh
