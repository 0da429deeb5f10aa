"""The constructors of the public strategies: one for each topology, as the Trainer's strategies have it."""

import inspect
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Literal

import torch

from sparkgap.cluster.units import Policy

from .namespace import Accelerator, CheckpointIO, ClusterEnvironment, Precision
from .strategy import DeviceStrategy


def on_one_of_host(
    self: Any,
    device: int | str | torch.device | None = None,
    accelerator: Accelerator | None = None,
    checkpoint_io: CheckpointIO | None = None,
    precision_plugin: Precision | None = None,
    debug: bool = False,
    replay: bool | Literal["require"] = True,
) -> None:
    """
    Args:
        device: An index, a string such as `"xla:1"`, or a `torch.device`. By default `Trainer(devices=...)` decides.
        accelerator: An `XLAAccelerator` (the default) or a `TPUAccelerator`.
        checkpoint_io: An `XLACheckpointIO` (the default), a subclass of `TorchCheckpointIO`, or a wrapper.
        precision_plugin: An `XLAPrecision`. By default `Trainer(precision=...)` decides.
        debug: Print where each compile comes from. torch_xla also explains each execution.
        replay: `True` replays where that is sound and traces elsewhere, `False` always traces, and `"require"`
            raises instead of tracing.
    """
    DeviceStrategy.__init__(
        self, accelerator, checkpoint_io, precision_plugin, {"debug": debug, "replay": replay}, device=device
    )


def on_mesh(
    self: Any,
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
    """
    Args:
        sharding: `"data"` keeps a copy of the model on each device. `"fsdp"` shards parameters, gradients and the
            optimizer's state.
        split_batches: Split each loader batch over the host's devices. By default, `batch_size` is per device.
        mesh: The size of each axis, such as `{"data": 2, "model": 2}`. The batch is split over `"data"`.
        rules: Patterns for parameters' names, each with the axis, or None, for each dimension.
        replay: As for `SingleDeviceXLAStrategy`, like the arguments after `state_dict_type`.
        state_dict_type: `"full"` saves one ordinary file, and `"sharded"` a directory of shards.
    """
    layout = {"sharding": sharding, "split_batches": split_batches, "mesh": mesh, "rules": rules}
    options = {"debug": debug, "replay": replay, "state_dict_type": state_dict_type, **layout}
    DeviceStrategy.__init__(self, accelerator, checkpoint_io, precision_plugin, options)


def on_one_unit(
    self: Any,
    device: int | str | torch.device | None = None,
    accelerator: Accelerator | None = None,
    checkpoint_io: CheckpointIO | None = None,
    precision_plugin: Precision | None = None,
    compile: bool = False,
    replay: bool | Literal["require"] = False,
) -> None:
    """
    Args:
        device: Optional, since a process has one device. `Trainer(devices=...)` decides which that is.
        accelerator: By default, the one for this kind of device.
        checkpoint_io: By default, one that writes atomically.
        precision_plugin: By default `Trainer(precision=...)` decides.
        compile: Run the module's steps through `torch.compile`, with the vendor's backend.
        replay: `True` gives that backend the whole step, with its update, or else its pieces. `"require"` raises
            instead of running a step in pieces. Either takes the place of `compile`.
    """
    options = {"compile": compile, "replay": replay}
    DeviceStrategy.__init__(self, accelerator, checkpoint_io, precision_plugin, options, device=device)


def on_processes(
    self: Any,
    accelerator: Accelerator | None = None,
    parallel_devices: list[torch.device] | None = None,
    cluster_environment: ClusterEnvironment | None = None,
    checkpoint_io: CheckpointIO | None = None,
    precision_plugin: Precision | None = None,
    timeout: timedelta = timedelta(minutes=30),
    compile: bool = False,
    replay: bool | Literal["require"] = False,
    **kwargs: Any,
) -> None:
    """
    Args:
        timeout: How long a collective may wait.
        compile: Run the module's steps through `torch.compile`, with the vendor's backend.
        replay: As for one device. The step then averages its gradients itself.
        kwargs: For `DistributedDataParallel`, such as `find_unused_parameters`.
    """
    kwargs.update(parallel_devices=parallel_devices, cluster_environment=cluster_environment, timeout=timeout)
    options = {"compile": compile, "replay": replay}
    DeviceStrategy.__init__(self, accelerator, checkpoint_io, precision_plugin, options, **kwargs)


def on_shards(
    self: Any,
    accelerator: Accelerator | None = None,
    parallel_devices: list[torch.device] | None = None,
    cluster_environment: ClusterEnvironment | None = None,
    checkpoint_io: CheckpointIO | None = None,
    precision_plugin: Precision | None = None,
    timeout: timedelta = timedelta(minutes=30),
    *,
    auto_wrap_policy: Policy = None,
    activation_checkpointing_policy: Policy = None,
    state_dict_type: Literal["full", "sharded"] = "full",
    compile: bool = False,
    replay: bool | Literal["require"] = False,
) -> None:
    """
    Args:
        timeout: How long a collective may wait.
        auto_wrap_policy: The submodules whose weights are gathered together: a set of classes, or a policy from
            `torch.distributed.fsdp.wrap`. By default, the members of a `ModuleList` or `Sequential` that have a
            million parameters.
        activation_checkpointing_policy: Likewise, those whose activations the backward pass computes again.
        state_dict_type: `"full"` saves one ordinary file, and `"sharded"` a directory of shards.
        compile: Run the module's steps through `torch.compile`, with the vendor's backend.
        replay: Sharded steps are not replayed. `True` says so, and `"require"` raises.
    """
    policies = {
        "auto_wrap_policy": auto_wrap_policy,
        "activation_checkpointing_policy": activation_checkpointing_policy,
    }
    options = {"compile": compile, "replay": replay, "state_dict_type": state_dict_type, **policies}
    job = {"parallel_devices": parallel_devices, "cluster_environment": cluster_environment, "timeout": timeout}
    DeviceStrategy.__init__(self, accelerator, checkpoint_io, precision_plugin, options, **job)


def for_fabric(constructor: Callable[..., None]) -> Callable[..., None]:
    """The same with `precision` for `precision_plugin`, as Fabric names it."""
    given = dict(inspect.signature(constructor).parameters)
    given["precision_plugin"] = given["precision_plugin"].replace(name="precision", annotation=Any)
    signature = inspect.Signature(list(given.values()))

    def __init__(*args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        constructor(*bound.args, **bound.kwargs)

    vars(__init__)["__signature__"] = signature
    return __init__
