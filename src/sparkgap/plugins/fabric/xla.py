"""The Fabric strategies for XLA devices. Their arguments are the Trainer's, with `precision` for the plug-in."""

from collections.abc import Sequence
from typing import Any, Literal

import torch

from ..accelerator import XLAAccelerator
from ..namespace import CheckpointIO, FabricAccelerator, FabricParallelStrategy, FabricSingleDeviceStrategy
from ..topology.mesh import Mesh, host_count, host_index
from ..topology.single import OneOfHost
from .precision import XLAPrecision
from .strategy import LoopStrategy


class SingleDeviceXLAStrategy(LoopStrategy, FabricSingleDeviceStrategy):
    """Run a Fabric loop on one XLA device."""

    strategy_name, _topology_class = "single_xla", OneOfHost
    accelerator_class, _precision_class = XLAAccelerator, XLAPrecision

    def __init__(
        self,
        device: int | str | torch.device | None = None,
        accelerator: FabricAccelerator | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision: Any = None,
        debug: bool = False,
        replay: bool | Literal["require"] = True,
    ) -> None:
        super().__init__(accelerator, checkpoint_io, precision, {"debug": debug, "replay": replay}, device=device)


class XLAStrategy(LoopStrategy, FabricParallelStrategy):
    """Run a Fabric loop on all XLA devices of a host or a pod, with the results of one device on the global batch."""

    strategy_name, _topology_class = "xla", Mesh
    accelerator_class, _precision_class = XLAAccelerator, XLAPrecision
    global_rank, node_rank, local_rank, world_size, num_nodes = host_index, host_index, 0, host_count, 1
    # Otherwise Lightning would add a sampler that repeats samples to make the hosts' parts equal.
    is_distributed = False
    distributed_sampler_kwargs: Any = None

    def __init__(
        self,
        sharding: Literal["data", "fsdp"] = "data",
        split_batches: bool = False,
        mesh: dict[str, int] | None = None,
        rules: dict[str, Sequence[Any]] | None = None,
        replay: bool | Literal["require"] = True,
        state_dict_type: Literal["full", "sharded"] = "full",
        accelerator: FabricAccelerator | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision: Any = None,
        debug: bool = False,
    ) -> None:
        layout = {"sharding": sharding, "split_batches": split_batches, "mesh": mesh, "rules": rules}
        options = {"debug": debug, "replay": replay, "state_dict_type": state_dict_type, **layout}
        super().__init__(accelerator, checkpoint_io, precision, options)
