"""A child process that runs functions of this package, with a time limit for each."""

import os
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Mapping
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

from sparkgap.engines.exported import Refusal

_DROPPED = ("TPU_", "PJRT_", "XLA_USE_SPMD", "XLA_PERSISTENT_", "CPU_NUM_DEVICES", "JAX_", "SLURM_", "MEGASCALE_")
_ISOLATING = {
    # Without these two, torch_xla and libtpu ask the cloud's metadata host.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    # These keep it from a chip that is attached, and from the lock that a training process takes.
    "PJRT_DEVICE": "CPU",
    "JAX_PLATFORMS": "cpu",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_LOG_DIR": "disabled",
}


class WorkerError(RuntimeError):
    """The function raised, or its process ended."""


class Worker:
    def __init__(self, module: str, activity: str, environment: Mapping[str, str]) -> None:
        self._module, self._activity, self._environment = module, activity, environment
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if self._process:
            return
        ours, theirs = socket.socketpair()
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_DROPPED)}
        environment |= {
            **_ISOLATING,
            **self._environment,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, self._module, str(theirs.fileno())],
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
            )
        self._connection = Connection(ours.detach())

    def call(self, timeout: float, function: str, *args: Any) -> Any:
        self.start()
        assert self._process
        try:
            self._connection.send((function, args))
            answer = self._connection.recv() if self._connection.poll(timeout) else None
        except (EOFError, OSError):
            code = self._process.wait()
            self._log.seek(0)
            output = self._log.read()[-1500:].decode(errors="replace")
            self.stop()
            hint = " The host may have run out of memory." if code == -9 else ""
            raise WorkerError(f"The process for {self._activity} ended with code {code}.{hint}\n{output}") from None
        except BaseException:
            self.stop()
            raise
        if answer is None:
            self.stop()
            raise TimeoutError(
                f"{self._activity.capitalize()} took more than timeout={timeout:g} s. Pass a larger one."
            )
        kind, value = answer
        if kind != "result":
            self.stop()
            raise (ValueError if kind == "refusal" else WorkerError)(value)
        return value

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            process.wait()
            self._connection.close()
            self._log.close()


def _serve(module_name: str, connection: Connection) -> None:
    module = import_module(module_name)
    while True:
        try:
            function, args = connection.recv()
        except EOFError:
            return
        try:
            connection.send(("result", getattr(module, function)(*args)))
        except Refusal as error:
            connection.send(("refusal", str(error)))
        except Exception as error:
            frames = "".join(traceback.format_tb(error.__traceback__)[-4:])
            connection.send(("error", f"{type(error).__name__}: {error}\nIt was raised here:\n{frames}"))


if __name__ == "__main__":
    _serve(sys.argv[1], Connection(int(sys.argv[2])))
