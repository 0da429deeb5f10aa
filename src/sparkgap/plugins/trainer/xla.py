"""The Trainer's strategies for XLA devices."""

from collections.abc import Sequence
from typing import Any, Literal

import torch

from ..accelerator import XLAAccelerator
from ..namespace import Accelerator, CheckpointIO, ParallelStrategy, Precision, SingleDeviceStrategy
from ..topology.mesh import Mesh, host_count, host_index
from ..topology.single import OneOfHost
from .precision import XLAPrecision
from .strategy import TrainerStrategy


class SingleDeviceXLAStrategy(TrainerStrategy, SingleDeviceStrategy):
    """Train on one XLA device, replaying the training step as one compiled program.

    Args:
        device: An index, a string such as `"xla:1"`, or a `torch.device`. By default `Trainer(devices=...)` decides.
        accelerator: An `XLAAccelerator` (the default) or a `TPUAccelerator`.
        checkpoint_io: An `XLACheckpointIO` (the default), a subclass of `TorchCheckpointIO`, or a wrapper.
        precision_plugin: An `XLAPrecision`. By default `Trainer(precision=...)` decides.
        debug: Print torch_xla's analysis of each compile and execution.
        replay: `True` replays where that is sound and traces elsewhere, `False` always traces, and `"require"`
            raises instead of tracing.
    """

    strategy_name, _topology_class = "single_xla", OneOfHost
    accelerator_class, _precision_class = XLAAccelerator, XLAPrecision

    def __init__(
        self,
        device: int | str | torch.device | None = None,
        accelerator: Accelerator | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        debug: bool = False,
        replay: bool | Literal["require"] = True,
    ) -> None:
        super().__init__(
            accelerator, checkpoint_io, precision_plugin, {"debug": debug, "replay": replay}, device=device
        )


class XLAStrategy(TrainerStrategy, ParallelStrategy):
    """Train on all XLA devices of a host or a pod, with the results of one device on the global batch.

    Args:
        sharding: `"data"` keeps a copy of the model on each device. `"fsdp"` shards parameters, gradients and the
            optimizer's state.
        split_batches: Split each loader batch over the host's devices. By default, `batch_size` is per device.
        mesh: The size of each axis, such as `{"data": 2, "model": 2}`. The batch is split over `"data"`.
        rules: Patterns for parameters' names, each with the axis, or None, for each dimension.
        replay: As for `SingleDeviceXLAStrategy`, like the arguments after `state_dict_type`.
        state_dict_type: `"full"` saves one ordinary file, and `"sharded"` a directory of shards.
    """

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
        accelerator: Accelerator | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        debug: bool = False,
    ) -> None:
        layout = {"sharding": sharding, "split_batches": split_batches, "mesh": mesh, "rules": rules}
        options = {"debug": debug, "replay": replay, "state_dict_type": state_dict_type, **layout}
        super().__init__(accelerator, checkpoint_io, precision_plugin, options)
