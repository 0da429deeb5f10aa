"""XLA devices, whichever library drives them."""

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Protocol

import psutil
import torch

from sparkgap.cluster.hosts import Hosts
from sparkgap.engines.base import Memory, MeshRuntime, Runtime, Spec
from sparkgap.engines.torch_xla import devices as torch_xla_devices

_PASSES = {"highest": "6 bfloat16 passes", "high": "3 bfloat16 passes", "medium": "1 bfloat16 pass"}


class Library(Protocol):
    """An engine's module `devices`. `load` or `require` comes first, and only the last four claim a device."""

    def load(self) -> None: ...
    def require(self) -> None: ...
    def require_tpu_selected(self) -> None: ...
    def require_single(self) -> None: ...
    def require_mesh(self) -> None: ...
    def kind(self) -> str: ...
    def chips(self) -> int: ...
    def tpu_count(self) -> int: ...
    def count(self) -> int: ...
    def compiles(self) -> int: ...
    def memory(self, device: torch.device) -> Memory | None: ...
    def start(self, index: int) -> Runtime: ...
    def join_hosts(self) -> tuple[Hosts, int]: ...
    def start_mesh(self, mesh: Mapping[str, int], batch_spec: Callable[[Sequence[int]], Spec]) -> MeshRuntime: ...


def library() -> Library:
    """Choose the library that drives XLA devices."""
    return torch_xla_devices


class XLABackend:
    """Whichever PJRT device the library selects."""

    name: ClassVar[str] = "xla"
    device_type: ClassVar[str] = "xla"

    def load(self) -> None:
        library().load()

    def require(self) -> None:
        library().require()

    def require_single(self) -> None:
        self.require()
        library().require_single()

    def require_mesh(self) -> None:
        self.require()
        library().require_mesh()

    def join_hosts(self) -> tuple[Hosts, int]:
        """Start the runtime on all devices. Returns its hosts, and the number of devices on all of them."""
        self.require_mesh()
        return library().join_hosts()

    def start_mesh(self, mesh: Mapping[str, int], batch_spec: Callable[[Sequence[int]], Spec]) -> MeshRuntime:
        """All hosts must call this."""
        return library().start_mesh(mesh, batch_spec)

    def count(self) -> int:
        try:
            self.load()
            return self._count()
        except Exception:  # `require` reports the cause to whoever asks for a device.
            return 0

    def _count(self) -> int:
        return library().count()

    def chips(self) -> int:
        """Count the TPU chips that this process may use."""
        return library().chips()

    def kind(self) -> str:
        return library().kind()

    def is_chip(self) -> bool:
        return self.kind() != "CPU"

    def advice(self) -> str | None:
        if self.kind() != "TPU":
            return None
        precision = torch.get_float32_matmul_precision()
        cost = f"the matmul precision is {precision!r}, so a float32 product takes {_PASSES[precision]}"
        if precision == "highest":
            return (
                f"{cost}, to match the CPU's. For speed, pass precision='bf16-mixed', "
                "or call torch.set_float32_matmul_precision('medium') at the start of the script."
            )
        return f"{cost}, and is less exact than the CPU's. torch.set_float32_matmul_precision('highest') matches that."

    def start(self, index: int) -> Runtime:
        self.require_single()
        return library().start(index)

    def memory(self, device: torch.device) -> Memory | None:
        self.require()
        return library().memory(device) or (None if self.is_chip() else _host_memory())

    def compiles(self) -> int:
        return library().compiles()


class TPUBackend(XLABackend):
    """XLA on TPU chips, and on nothing else."""

    name = "tpu"

    def require(self) -> None:
        super().require()
        if not self.chips():
            raise RuntimeError("No TPU chip is attached to this host. Use XLAAccelerator to train without one.")
        library().require_tpu_selected()

    def is_chip(self) -> bool:
        return True

    def _count(self) -> int:
        return super()._count() if self.kind() == "TPU" else library().tpu_count()


def _host_memory() -> Memory:
    import resource

    host = psutil.virtual_memory()
    used = psutil.Process().memory_info().rss
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts it in KiB.
    return Memory(used, max(used, peak), host.available, host.total, of_host=True)
