"""What the strategies for Gaudi and TorchTPU have in common, in Trainer and Fabric."""

import atexit
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, distributed
from typing_extensions import override

from sparkgap.backends.eager import EagerBackend, Job
from sparkgap.cluster import ranks
from sparkgap.state.interrupts import HeldInterrupt

from . import lightning_private
from .accelerator import EagerAccelerator
from .namespace import (
    CheckpointIO,
    ClusterEnvironment,
    FabricAccelerator,
    MisconfigurationException,
    rank_zero_info,
    rank_zero_warn,
    reset_seed,
)
from .precision import supported
from .strategy import DeviceStrategy

_T = TypeVar("_T")
_ONLY_FOR_CUDA = ("ddp_comm_state", "ddp_comm_hook", "ddp_comm_wrapper", "model_averaging_period")


class OnEagerDevice(DeviceStrategy):
    """Uses Lightning's own precision plug-ins, as the CPU does."""

    accelerator_class: ClassVar[type[EagerAccelerator]]
    _plugins: Any
    """The package that has those plug-ins."""
    _unit: int | None = None

    def __init__(self, compile: bool, **others: Any) -> None:
        if not isinstance(compile, bool):
            raise ValueError(f"compile={compile!r} is not valid. Pass True or False.")
        self.compile = compile
        super().__init__(**others)
        if compile and self._backend.is_lazy():
            raise MisconfigurationException(
                "compile=True needs Gaudi's eager mode, and this process is in lazy mode. "
                "Set PT_HPU_LAZY_MODE=0 before Python starts, or pass compile=False."
            )

    @property
    def root_device(self) -> torch.device:
        return self._backend.device

    @property
    def _backend(self) -> EagerBackend:
        return self.accelerator_class.backend

    @override
    def _new_precision(self, name: str) -> Any:
        name = supported(name, self._backend.device_type)
        if name == "bf16-mixed":
            return self._plugins.MixedPrecision(name, self._backend.device_type)
        return self._plugins.HalfPrecision(name) if name == "bf16-true" else self._plugins.Precision()

    @override
    def _check_precision(self, plugin: Any) -> None:
        device_type = self._backend.device_type
        if isinstance(plugin, self._plugins.MixedPrecision) and plugin.device != device_type:
            raise TypeError(
                f"{type(self).__name__} was given MixedPrecision for {plugin.device!r}, which would leave "
                f"{device_type!r} tensors in float32. Pass precision='bf16-mixed' beside the strategy."
            )
        if type(plugin).__name__ == "XLAPrecision":
            raise TypeError(f"{type(self).__name__} cannot use XLAPrecision. Pass precision=... beside the strategy.")

    @override
    def _open(self) -> EagerBackend:
        backend = self._backend.start(self._unit)
        rank_zero_info(f"sparkgap: using {backend.device_type} ({backend.kind()})")
        if caveat := backend.caveat():
            rank_zero_warn(caveat)
        if advice := backend.advice():
            rank_zero_info(f"sparkgap: {advice}")
        return backend

    @override
    def _last_device(self) -> EagerBackend | None:
        return self._backend if self._backend.is_started() else None

    def _compiled(self, function: Callable[..., Any]) -> Any:
        return self._backend.compiled(function)

    def _update(self, step: Callable[[Callable[[], None]], _T]) -> _T:
        """Call `step`, which calls its argument once the gradients are ready. Ctrl-C waits from then on."""
        interrupt = HeldInterrupt()
        try:
            result = step(interrupt.hold)
            self._backend.cut()
        finally:
            interrupt.release()
        return result

    def _check_type(self, device: torch.device) -> None:
        if device.type != self._backend.device_type:
            raise MisconfigurationException(
                f"{type(self).__name__} needs a device of type {self._backend.device_type!r}, and got {str(device)!r}. "
                "Leave the device out."
            )


class OneEagerDevice(OnEagerDevice):
    """It comes before Lightning's `SingleDeviceStrategy` in the bases."""

    def __init__(
        self,
        device: int | str | torch.device | None = None,
        accelerator: FabricAccelerator | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision: Any = None,
        compile: bool = False,
    ) -> None:
        super().__init__(compile, accelerator=accelerator, io=checkpoint_io, precision=precision)
        self._root_device = self._backend.device
        if device is not None:
            given = torch.device(self._backend.device_type, device) if isinstance(device, int) else torch.device(device)
            self._check_type(given)
            if given.index:
                picking = f", and pass devices=[{given.index}] to pick a module" if self._backend.can_pick_units else ""
                raise MisconfigurationException(
                    f"device={device!r} cannot be used: a process drives one {self._backend.label}, whose index is 0. "
                    f"Leave the device out{picking}."
                )

    @property
    def parallel_devices(self) -> list[torch.device]:
        return []

    @parallel_devices.setter
    def parallel_devices(self, devices: list[torch.device]) -> None:
        self._unit = devices[0].index if devices else None
        self._warn_of_idle_devices(len(devices), f"{self._backend.label}s", "or use the DDP strategy")


class EagerDDP(OnEagerDevice, lightning_private.WithoutDeviceIds):
    """It comes before Lightning's `DDPStrategy` in the bases."""

    starts_processes = True
    parallel_devices: Any
    cluster_environment: Any
    launcher: Any
    num_nodes: int
    num_processes: int
    global_rank: int
    local_rank: int
    node_rank: int
    world_size: int
    _vote_timeout: timedelta | None = None

    def __init__(
        self,
        accelerator: FabricAccelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision: Any = None,
        timeout: timedelta = timedelta(minutes=30),
        compile: bool = False,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("start_method", "popen") != "popen":
            raise ValueError(
                f"start_method={kwargs['start_method']!r} cannot be used: a {self._backend.label} belongs to a process "
                "of its own. Leave it out, and run the code as a script."
            )
        if refused := [name for name in _ONLY_FOR_CUDA if kwargs.get(name) is not None]:
            raise ValueError(f"{refused[0]} cannot be used: Lightning applies it on CUDA only. Leave it out.")
        for device in parallel_devices or ():
            self._check_type(device)
        super().__init__(
            compile,
            accelerator=accelerator,
            io=checkpoint_io,
            precision=precision,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            timeout=timeout,
            **{"process_group_backend": self._backend.collectives, **kwargs},
        )

    @classmethod
    @override
    def names(cls) -> dict[str, dict[str, Any]]:
        unused = {
            f"ddp_find_unused_parameters_{flag}".lower(): {"find_unused_parameters": flag} for flag in (True, False)
        }
        return {**super().names(), "ddp": {}, **unused}

    @property
    def _job(self) -> Job:
        return Job(self.num_nodes, self.num_processes)

    @override
    def adapt_launcher(self) -> None:
        lightning_private.intercept_launch(self.launcher, self._prepare_launch, self._start_rank)

    def _prepare_launch(self) -> None:
        self._backend.prepare(self._job, is_launcher=True)

    def _start_rank(self, command: list[str], env: dict[str, str], cwd: str | None) -> Any:
        if self._backend.is_started():
            rank_zero_info(
                f"sparkgap: this process already holds {self._backend.label}s that its ranks need, so the script "
                "starts again under torchrun."
            )
            ranks.restart_under_torchrun(command, cwd, *self._job)
        rank = self.node_rank * self.num_processes + int(env["LOCAL_RANK"])
        return ranks.start(command, {**env, "RANK": str(rank), "LOCAL_WORLD_SIZE": str(self.num_processes)}, cwd)

    @override
    def join_group(self, backend: str, timeout: Any) -> None:
        self._backend.prepare(self._job, is_launcher=False)
        cluster = self.cluster_environment
        os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
        units = [device.index for device in self.parallel_devices]
        unit = units[self.local_rank] if len(set(units)) == len(units) else None
        self._unit = self._backend.join(self._job, self.global_rank, self.local_rank, unit)
        # Before the group forms, since a rank that has used its device already is waiting for ours.
        self._start()
        if self._precision_attribute == "precision_plugin":  # Fabric does not seed again.
            reset_seed()
        if not distributed.is_initialized():
            distributed.init_process_group(backend, rank=self.global_rank, world_size=self.world_size, timeout=timeout)
            atexit.register(_leave_group)
        self._vote_timeout = timeout

    @override
    def _of_all_ranks(self, value: _T) -> list[_T]:
        if not distributed.is_initialized():
            return [value]
        values = [value] * self.world_size
        distributed.all_gather_object(values, value)
        return values

    def _reduce(self, stock: Callable[..., Any], tensor: Any, group: Any, operation: Any) -> Any:
        """hccl has no mean."""
        is_mean = operation.lower() in ("mean", "avg") if isinstance(operation, str) else operation == _MEAN
        if not isinstance(tensor, Tensor) or not distributed.is_initialized():
            return tensor
        total = stock(tensor.to(self.root_device), group, "sum" if is_mean else operation)
        if is_mean:
            total = total / distributed.get_world_size(group)
        return tensor if total is tensor else tensor.copy_(total)


_MEAN = distributed.ReduceOp.AVG


def _leave_group() -> None:
    """TorchTPU ends with a barrier while a group exists, in which a rank that has failed would wait for ever."""
    if distributed.is_initialized():
        distributed.destroy_process_group()
