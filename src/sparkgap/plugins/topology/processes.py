"""One device in each of several processes, under Lightning's `DDPStrategy`."""

import atexit
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ClassVar, TypeVar

from torch import Tensor, distributed
from typing_extensions import override

from sparkgap.backends.eager import Job
from sparkgap.cluster import ranks

from ..namespace import rank_zero_info
from ..private import launchers
from .single import OneUnit

_T = TypeVar("_T")
_ONLY_FOR_CUDA = ("ddp_comm_state", "ddp_comm_hook", "ddp_comm_wrapper", "model_averaging_period")
_WITH_REPLAY = (
    *("parallel_devices", "cluster_environment", "timeout", "process_group_backend", "start_method", *_ONLY_FOR_CUDA),
    *("bucket_cap_mb", "broadcast_buffers", "find_unused_parameters", "static_graph", "gradient_as_bucket_view"),
)
"""Replay has no use for the last three: it finds unused parameters at no cost, and its buckets are a program's."""


class Processes(OneUnit):
    aliases: ClassVar[dict[str, dict[str, Any]]] = {
        "ddp": {},
        "ddp_find_unused_parameters_true": {"find_unused_parameters": True},
        "ddp_find_unused_parameters_false": {"find_unused_parameters": False},
    }
    drives_several = True
    _timeout: timedelta | None = None

    @override
    def configure(self, **arguments: Any) -> dict[str, Any]:  # type: ignore[override]
        if arguments.get("start_method", "popen") != "popen":
            raise ValueError(
                f"start_method={arguments['start_method']!r} cannot be used: a {self.backend.label} belongs to a "
                "process of its own. Leave it out, and run the code as a script."
            )
        if refused := [name for name in _ONLY_FOR_CUDA if arguments.get(name) is not None]:
            raise ValueError(f"{refused[0]} cannot be used: Lightning applies it on CUDA only. Leave it out.")
        for device in arguments["parallel_devices"] or ():
            self._check_type(device)
        if self._strategy.replay:
            self.averaging = _averaging(arguments)
        return {"process_group_backend": self.backend.collectives, **arguments}

    @override
    def choose(self, devices: Any) -> Any:
        return devices

    def adapt(self, launcher: Any) -> None:
        launchers.intercept_launch(launcher, self._prepare_launch, self._start_rank)

    def join(self, collectives: str, timeout: timedelta, start: Callable[[], object]) -> None:
        """Take this rank's device through `start`, and form the process group."""
        strategy, cluster = self._strategy, self._strategy.cluster_environment
        self.backend.prepare(self._job, is_launcher=False)
        os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
        units = [device.index for device in strategy.parallel_devices]
        unit = units[strategy.local_rank] if len(set(units)) == len(units) else None
        self.unit = self.backend.join(self._job, strategy.global_rank, strategy.local_rank, unit)
        start()  # Before the group forms, since a rank that has used its device already is waiting for ours.
        self._timeout = timeout
        if not distributed.is_initialized():
            place = {"rank": strategy.global_rank, "world_size": strategy.world_size}
            distributed.init_process_group(collectives, timeout=timeout, **place)
            atexit.register(_leave_group)

    @override
    def gather(self, value: _T) -> list[_T]:
        if not distributed.is_initialized():
            return [value]
        values = [value] * self._strategy.world_size
        distributed.all_gather_object(values, value)
        return values

    @override
    def vote(self, decision: bool, needs_all: bool) -> bool:
        return ranks.vote(decision, needs_all, self._timeout)

    @override
    def reduce(self, stock: Callable[..., Any], tensor: Any, group: Any, operation: Any) -> Any:
        """hccl has no mean."""
        if not isinstance(tensor, Tensor) or not distributed.is_initialized():
            return tensor
        is_text = isinstance(operation, str)
        is_mean = operation.lower() in ("mean", "avg") if is_text else operation == distributed.ReduceOp.AVG
        total = stock(tensor.to(self.root_device), group, "sum" if is_mean else operation)
        if is_mean:
            total = total / distributed.get_world_size(group)
        return tensor if total is tensor else tensor.copy_(total)

    @property
    def _job(self) -> Job:
        return Job(self._strategy.num_nodes, self._strategy.num_processes)

    def _prepare_launch(self) -> None:
        self.backend.prepare(self._job, is_launcher=True)

    def _start_rank(self, command: list[str], env: dict[str, str], cwd: str | None) -> Any:
        if self.backend.is_started():
            rank_zero_info(
                f"sparkgap: this process already holds {self.backend.label}s that its ranks need, so the script "
                "starts again under torchrun."
            )
            ranks.restart_under_torchrun(command, cwd, *self._job)
        processes = self._job.processes
        rank = self._strategy.node_rank * processes + int(env["LOCAL_RANK"])
        return ranks.start(command, {**env, "RANK": str(rank), "LOCAL_WORLD_SIZE": str(processes)}, cwd)


def _averaging(arguments: dict[str, Any]) -> ranks.Averaging:
    if refused := [name for name in arguments if name not in _WITH_REPLAY]:
        raise ValueError(
            f"{refused[0]}={arguments[refused[0]]!r} cannot be used with replay, under which the step averages its "
            "gradients without DistributedDataParallel. Leave it out, or pass replay=False."
        )
    megabytes = 25 if arguments.get("bucket_cap_mb") is None else arguments["bucket_cap_mb"]
    if not isinstance(megabytes, int | float) or not megabytes >= 0:
        raise ValueError(f"bucket_cap_mb={megabytes!r} is not valid. Pass a size in MB, such as 25.")
    return ranks.Averaging(int(megabytes * 2**20), arguments.get("broadcast_buffers", True), arguments["timeout"])


def _leave_group() -> None:
    """TorchTPU ends with a barrier while a group exists, in which a rank that has failed would wait for ever."""
    if distributed.is_initialized():
        distributed.destroy_process_group()
