"""Join the other processes of a TPU pod, of torchrun or of SLURM into one runtime."""

import atexit
import faulthandler
import functools
import os
import socket
import sys
from datetime import timedelta
from typing import Any

import jax
from torch import distributed

from sparkgap.cluster.hosts import Hosts
from sparkgap.engines.jax import private

_HEARTBEAT_SECONDS = 60
_GRACE_SECONDS = 10
_WAIT = timedelta(minutes=30)


@functools.cache
def join(kind: str) -> Hosts:
    if not jax.distributed.is_initialized() and (arguments := _launch(kind)):
        if private.has_started():
            raise RuntimeError(
                "This process is one of several, but JAX has started on its own devices already and cannot join the "
                "others now. Use XLAStrategy before any other JAX or XLA work, or call jax.distributed.initialize() "
                "at the start of the script."
            )
        jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from Lightning.
        jax.distributed.initialize(**arguments, heartbeat_timeout_seconds=_HEARTBEAT_SECONDS)
        atexit.register(_leave_after_error)
    platform = kind.lower()
    index, count = jax.process_index(platform), jax.process_count(platform)
    return Hosts(index, count, _Store() if count > 1 else None)


def _launch(kind: str) -> dict[str, Any] | None:
    """The arguments for `jax.distributed.initialize`, or None for a process that is alone."""
    variables = os.environ
    if _number("WORLD_SIZE") > 1 and {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= variables.keys():
        own = [_number("LOCAL_RANK")] if _number("LOCAL_WORLD_SIZE") > 1 else []
        return _stated(_number("RANK"), _number("WORLD_SIZE"), own)
    if (tasks := _number("SLURM_STEP_NUM_TASKS")) > 1 and "SLURM_PROCID" in variables:
        # JAX would give each task one GPU, even if it is the only task of its node.
        own = [_number("SLURM_LOCALID")] if tasks > _number("SLURM_STEP_NUM_NODES") else []
        if {"MASTER_ADDR", "MASTER_PORT"} <= variables.keys():
            return _stated(_number("SLURM_PROCID"), tasks, own)
        return {"cluster_detection_method": "slurm", "num_processes": tasks, "local_device_ids": own}
    names = variables.get("TPU_WORKER_HOSTNAMES", ",")
    is_alone = variables.get("TPU_PROCESS_BOUNDS") == "1,1,1" or (
        "," not in names and "MEGASCALE_NUM_SLICES" not in variables
    )
    if kind == "TPU" and not is_alone and (pod := private.pod()) and pod[1] > 1:
        return {"cluster_detection_method": pod[0]}
    return None


def _stated(index: int, count: int, own_devices: list[int]) -> dict[str, Any]:
    host, port = os.environ["MASTER_ADDR"], _number("MASTER_PORT")
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun serves that port itself.
        store = distributed.TCPStore(host, port, timeout=_WAIT)
        name = f"sparkgap/port/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        if index == 0:
            with socket.socket() as free:
                free.bind(("", 0))
                store.set(name, str(free.getsockname()[1]))
        port = int(store.get(name))
    address = f"{host}:{port}"
    return {
        "coordinator_address": address,
        "coordinator_bind_address": address if host in ("localhost", "127.0.0.1") else None,
        "num_processes": count,
        "process_id": index,
        "local_device_ids": own_devices,
        "cluster_detection_method": "deactivate",
    }


def _number(name: str) -> int:
    value = os.environ.get(name) or "0"
    if not value.isdecimal():
        raise RuntimeError(f"{name}={value!r} is not valid. Set it to a whole number, or unset it.")
    return int(value)


def _leave_after_error() -> None:
    """At exit JAX waits minutes for the other processes, which after an uncaught error are waiting for this one."""
    if hasattr(sys, "last_value"):
        sys.stdout.flush()
        faulthandler.dump_traceback_later(_GRACE_SECONDS, file=os.open(os.devnull, os.O_WRONLY), exit=True)


class _Store(distributed.Store):
    """Lets gloo's ranks find each other through the service that JAX's processes already share."""

    def set(self, key: str, value: Any) -> None:
        data = value.encode() if isinstance(value, str) else bytes(value)
        private.coordinator().key_value_set_bytes(key, data, allow_overwrite=True)

    def get(self, key: str) -> bytes:
        return private.coordinator().blocking_key_value_get_bytes(key, int(1000 * _WAIT.total_seconds()))

    def wait(self, keys: list[str], timeout: timedelta = _WAIT) -> None:
        for key in keys:
            self.get(key)
