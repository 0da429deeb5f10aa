"""Start the further processes of a job, let them vote, and see that none outlives it."""

import atexit
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, distributed

from sparkgap.core.environment import script_runner
from sparkgap.core.threads import is_main_thread

_PR_SET_PDEATHSIG = 1


class Averaging(NamedTuple):
    """How replayed steps average their gradients."""

    bucket_bytes: int
    shares_buffers: bool
    """Whether each reduction also gives all ranks the first one's buffers."""
    timeout: timedelta | None


def start(command: list[str], environment: dict[str, str], folder: str | None) -> "subprocess.Popen[bytes]":
    # Linux sends the signal when the thread that started the child ends.
    can_tie = sys.platform == "linux" and is_main_thread()
    tie = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL) if can_tie else None
    child = subprocess.Popen(_as_started(command), env=environment, cwd=folder, preexec_fn=tie)
    atexit.register(_see_off, child)
    return child


def restart_under_torchrun(command: list[str], folder: str | None, nodes: int, processes: int) -> NoReturn:
    """Replace this process, which is the one way to give back devices that it has claimed."""
    options = {
        "nnodes": nodes,
        "nproc-per-node": processes,
        "node-rank": os.environ["NODE_RANK"],
        "master-addr": os.environ["MASTER_ADDR"],
        "master-port": os.environ["MASTER_PORT"],
    }
    environment = {name: value for name, value in os.environ.items() if name not in ("LOCAL_RANK", "WORLD_SIZE")}
    torchrun = ["-m", "torch.distributed.run", *(f"--{name}={value}" for name, value in options.items()), "--no-python"]
    sys.stdout.flush()
    sys.stderr.flush()
    os.chdir(folder or ".")
    for descriptor in map(int, os.listdir("/dev/fd")):  # A driver's files may have been opened as inheritable.
        with suppress(OSError):
            os.set_inheritable(descriptor, descriptor <= 2)
    os.execve(sys.executable, [sys.executable, *torchrun, *_as_started(command)], environment)


def vote(decision: bool, needs_all: bool, timeout: timedelta | None) -> bool:
    """Decide together. The votes travel between the hosts, since reading them from a device would wait for its work."""
    if not distributed.is_initialized():
        return bool(decision)
    (worst,) = highest([bool(decision) != needs_all], timeout)
    return bool(worst) != needs_all


def highest(numbers: Sequence[int], timeout: timedelta | None) -> list[int]:
    """The highest that any rank gives in each position. These too travel between the hosts."""
    vector = torch.from_numpy(np.array(numbers, dtype=np.int64))
    distributed.all_reduce(vector, distributed.ReduceOp.MAX, host_group(timeout))
    return vector.tolist()


def share(tensors: Iterable[Tensor]) -> None:
    """Give tensors on the device the values that the first rank has."""
    for tensor in tensors:
        dense = tensor.data.contiguous()
        distributed.broadcast(dense, 0)
        if not tensor.is_contiguous():
            tensor.data.copy_(dense)


def host_group(timeout: timedelta | None) -> Any:
    """All ranks, over gloo."""
    return _host_group(distributed.group.WORLD, timeout)


@cache
def _host_group(world: Any, timeout: timedelta | None) -> Any:
    """One for each default group, with which it ends."""
    return distributed.new_group(backend="gloo", timeout=timeout)


def _as_started(command: list[str]) -> list[str]:
    return [command[0], *script_runner, *command[1:]]


def _see_off(child: "subprocess.Popen[bytes]") -> None:
    """After an uncaught error the child would wait in a collective. Otherwise it may have work to finish."""
    if hasattr(sys, "last_value"):
        with suppress(subprocess.TimeoutExpired):
            child.wait(2)  # It may be the cause, and be printing its own error.
        child.kill()
    elif child.wait() > 0:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(child.returncode)
