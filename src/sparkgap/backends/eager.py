"""What the devices have in common that torch drives itself, one in each process."""

import sys
from abc import abstractmethod
from collections.abc import Callable
from importlib import util
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from sparkgap.backends.base import Backend
from sparkgap.core.imports import import_without_draws
from sparkgap.engines.eager import EagerEngine


class Job(NamedTuple):
    """The shape of a run with several processes."""

    nodes: int
    processes: int
    """On each node."""


class EagerBackend(Backend):
    """A vendor's file fills in the rest."""

    label: ClassVar[str]
    """What people call one device."""
    package: ClassVar[str]
    """The module whose import registers the device with torch."""
    how_to_install: ClassVar[str]
    collectives: ClassVar[str]
    """The backend for torch.distributed."""
    compiler: ClassVar[str]
    """The backend for torch.compile."""
    compiler_changes_inputs: ClassVar[bool] = True
    """Whether that backend has AOTAutograd keep changes of the inputs within the graph."""
    can_pick_units: ClassVar[bool] = True

    _missed_seeding = False

    @property
    def device(self) -> torch.device:
        return torch.device(self.device_type, 0)

    def is_installed(self) -> bool:
        root = self.package.partition(".")[0]
        return sys.modules.get(root) is not None or (root not in sys.modules and util.find_spec(root) is not None)

    def load(self) -> None:
        root = self.package.partition(".")[0]
        if not self.is_installed():
            raise ModuleNotFoundError(
                f"A {self.label} needs {root}, which is not installed. {self.how_to_install}", name=root
            )
        self._missed_seeding |= self.package not in sys.modules
        try:
            import_without_draws(self.package)
        except Exception as error:  # Vendors also assert versions, and load shared libraries.
            raise ImportError(
                f"{root} does not load beside torch {torch.__version__} ({error!r}). {self.how_to_install}"
            ) from error

    def require(self) -> None:
        self.load()
        if not self.units():
            raise RuntimeError(
                f"{self.package.partition('.')[0]} finds no {self.label} on this host. "
                "Check the driver, and in a container, that the devices are passed through."
            )

    def _count(self) -> int:
        return len(self.units())

    def start(self, index: int | None = None) -> EagerEngine:
        """Claim the unit `index`, or any."""
        self.require()
        self.select(index)
        torch.empty(1, device=self.device)
        if self._missed_seeding:
            self._missed_seeding = False
            self.seed(torch.initial_seed())
        return EagerEngine(self.device, self)

    def replaying(self) -> EagerEngine:
        """The engine that replays steps on the device which `start` has claimed."""
        from sparkgap.engines.vendor_compile.engine import CompilingEngine  # This loads torch's compiler.
        from sparkgap.engines.vendor_compile.program import Compiler

        return CompilingEngine(self.device, self, Compiler(self.compiler, self.compiler_changes_inputs))

    def held_engine(self) -> EagerEngine | None:
        return EagerEngine(self.device, self) if self.is_started() else None

    def is_lazy(self) -> bool:
        """Whether operations wait for `flush`."""
        return False

    def flush(self) -> None:
        """Start the operations that are waiting."""

    def compiled(self, function: Callable[..., Any]) -> Any:
        return torch.compile(function, backend=self.compiler, dynamic=None if self.has_dynamic_shapes() else False)

    def has_dynamic_shapes(self) -> bool:
        """Whether the compiler takes symbolic sizes, which Dynamo would give it from the second shape on."""
        return False

    def profiler_options(self, folder: str, rank: int) -> dict[str, Any]:
        """The arguments with which `torch.profiler.profile` traces the device. Its own files go to `folder`."""
        return {"activities": [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.PrivateUse1]}

    def caveat(self) -> str | None:
        """Say how results will differ from the CPU's, if a setting makes them."""
        return None

    @abstractmethod
    def units(self) -> list[int]:
        """The numbers of the devices that this process may use. It claims none."""

    @abstractmethod
    def is_started(self) -> bool:
        """Whether this process has claimed a device."""

    @abstractmethod
    def select(self, unit: int | None) -> None:
        """Decide which device the first use will claim."""

    @abstractmethod
    def prepare(self, job: Job, is_launcher: bool) -> None:
        """Set the variables that all ranks need. The launcher calls this first, and then each rank does."""

    @abstractmethod
    def join(self, job: Job, rank: int, local_rank: int, unit: int | None) -> int | None:
        """Tell the vendor this process's place, and return the unit to start. `unit` is the one that the user named."""

    @abstractmethod
    def stats(self) -> dict[str, Any]:
        """The vendor's own figures."""

    @abstractmethod
    def random_state(self) -> Tensor: ...

    @abstractmethod
    def set_random_state(self, state: Tensor) -> None: ...

    @abstractmethod
    def seed(self, seed: int) -> None: ...
