"""XLA devices, whichever library drives them."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from importlib import import_module
from typing import ClassVar, Protocol, cast

import psutil
import torch

from sparkgap.backends.base import Backend
from sparkgap.cluster.hosts import Hosts
from sparkgap.core import matmul
from sparkgap.core.exclusive import OneThread
from sparkgap.engines.base import XLA_DEVICE_TYPES, Memory, MeshEngine, ReplayEngine
from sparkgap.engines.exported import Held
from sparkgap.engines.jax import loader as jax_loader
from sparkgap.engines.torch_xla import loader as torch_xla_loader

_PASSES = {"highest": "6 bfloat16 passes", "high": "3 bfloat16 passes", "medium": "1 bfloat16 pass"}
_RUNS = OneThread(
    "The thread {} has a run on XLA devices, and a process records the work of all its threads together. Start this "
    "run once that one has ended (for Fabric, after fabric.strategy.teardown()), or in another process."
)


class Library(Protocol):
    """An engine's module `devices`. Only the last seven of these claim a device."""

    def require(self) -> None: ...
    def require_tpu_selected(self) -> None: ...
    def require_single(self) -> None: ...
    def require_mesh(self) -> None: ...
    def kind(self) -> str: ...
    def chips(self) -> int: ...
    def tpu_count(self) -> int: ...
    def count(self) -> int: ...
    def compiles(self) -> int: ...
    def label(self, name: str) -> AbstractContextManager[None]: ...
    def device(self, index: int) -> torch.device: ...
    def memory(self, device: torch.device) -> Memory | None: ...
    def start(self, index: int) -> ReplayEngine: ...
    def recording(self, folder: str) -> AbstractContextManager[None]: ...
    def join_hosts(self) -> tuple[Hosts, int]: ...
    def start_mesh(self, mesh: Mapping[str, int]) -> MeshEngine: ...
    def start_dry(self, mesh: Mapping[str, int], held: Callable[[], list[Held]], with_values: bool) -> ReplayEngine: ...


def engine_name() -> str:
    """torch_xla is chosen wherever it is installed and fits torch. If neither engine does, raise the ways out."""
    if not (against_torch_xla := torch_xla_loader.objection()):
        return "torch_xla"
    if not (against_jax := jax_loader.objection()):
        return "jax"
    raise (ModuleNotFoundError if against_torch_xla == torch_xla_loader.ABSENT else ImportError)(
        f"XLA devices need JAX or torch_xla, but {against_jax}, and {against_torch_xla}. Install "
        "sparkgap's `jax` extra (on a TPU `jax-tpu`): pip install 'sparkgap[jax]'. Or, on Linux x86-64, its `xla` "
        f"extra (on a TPU `tpu`): {torch_xla_loader.COMMAND}",
        name="torch_xla",
    )


def library() -> Library:
    """Load the library that drives XLA devices, or raise an error that names the fix."""
    name = engine_name()
    (jax_loader if name == "jax" else torch_xla_loader).load()
    return cast(Library, import_module(f"sparkgap.engines.{name}.devices"))


class XLABackend(Backend):
    """Whichever PJRT device the library selects."""

    name: ClassVar[str] = "xla"
    device_type: ClassVar[str] = "xla"
    tensor_types: ClassVar[tuple[str, ...]] = XLA_DEVICE_TYPES
    """What the engines call their devices."""
    _tensor_type: ClassVar[str] = ""
    always_compiles = True
    distributions = ("jax", "jaxlib", "torch_xla", "libtpu")
    variables = ("PJRT_", "JAX_", "XLA_", "PT_XLA_", "XRT_", "TPU_", "LIBTPU_", "CPU_NUM_", "NEURON_RT_")

    def load(self) -> None:
        library()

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

    def _count(self) -> int:
        return library().count()

    def kind(self) -> str:
        return library().kind()

    def device_at(self, index: int = 0) -> torch.device:
        device = library().device(index)
        XLABackend._tensor_type = device.type
        return device

    def tensor_type(self) -> str:
        """What the engine calls its devices. Once a strategy exists, Dynamo can follow this."""
        return self._tensor_type or self.device_at().type

    def is_chip(self) -> bool:
        return self.kind() != "CPU"

    def is_automatic(self) -> bool:
        return self.is_chip() and self.kind() not in ("CUDA", "ROCM")  # Lightning drives those itself.

    def advice(self) -> str | None:
        if self.kind() != "TPU":
            return None
        precision = matmul.precision()
        cost = f"the matmul precision is {precision!r}, so a float32 product takes {_PASSES[precision]}"
        if precision == "highest":
            return (
                f"{cost}, to match the CPU's. For speed, pass precision='bf16-mixed', "
                "or call torch.set_float32_matmul_precision('medium') at the start of the script."
            )
        return f"{cost}, and is less exact than the CPU's. torch.set_float32_matmul_precision('highest') matches that."

    def claimed(self) -> AbstractContextManager[None]:
        return _RUNS.held()

    def start(self, index: int | None = None) -> ReplayEngine:
        self.require_single()
        return library().start(index or 0)

    def memory(self, device: torch.device) -> Memory | None:
        self.require()
        return library().memory(device) or (None if self.is_chip() else _host_memory())


class TPUBackend(XLABackend):
    """XLA on TPU chips, and on nothing else."""

    name = "tpu"

    def require(self) -> None:
        super().require()
        if not library().chips():
            raise RuntimeError("No TPU chip is attached to this host. Use XLAAccelerator to train without one.")
        library().require_tpu_selected()

    def is_chip(self) -> bool:
        return True

    is_automatic = is_chip

    def _count(self) -> int:
        return super()._count() if self.kind() == "TPU" else library().tpu_count()


def _host_memory() -> Memory:
    host = psutil.virtual_memory()
    used = psutil.Process().memory_info().rss
    if sys.platform == "win32":
        peak = psutil.Process().memory_info().peak_wset
    else:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Memory(used, max(used, peak), host.available, host.total, of_host=True)
