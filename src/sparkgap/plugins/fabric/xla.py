"""The Fabric strategies for XLA devices. Their arguments are the Trainer's, with `precision` for the plug-in."""

from typing import Any

from .. import arguments
from ..accelerator import XLAAccelerator
from ..namespace import FabricParallelStrategy, FabricSingleDeviceStrategy
from ..topology.mesh import Mesh, host_count, host_index
from ..topology.single import OneOfHost
from .precision import XLAPrecision
from .strategy import LoopStrategy


class SingleDeviceXLAStrategy(LoopStrategy, FabricSingleDeviceStrategy):
    """Run a Fabric loop on one XLA device."""

    strategy_name, _topology_class = "single_xla", OneOfHost
    accelerator_class, _precision_class = XLAAccelerator, XLAPrecision
    __init__ = arguments.for_fabric(arguments.on_one_of_host)


class XLAStrategy(LoopStrategy, FabricParallelStrategy):
    """Run a Fabric loop on all XLA devices of a host or a pod, with the results of one device on the global batch."""

    strategy_name, _topology_class = "xla", Mesh
    accelerator_class, _precision_class = XLAAccelerator, XLAPrecision
    global_rank, node_rank, local_rank, world_size, num_nodes = host_index, host_index, 0, host_count, 1
    # Otherwise Lightning would add a sampler that repeats samples to make the hosts' parts equal.
    is_distributed = False
    distributed_sampler_kwargs: Any = None
    __init__ = arguments.for_fabric(arguments.on_mesh)
