"""Accelerators: a backend behind Lightning's interface."""

import functools
from typing import Any, ClassVar

import torch
from typing_extensions import override

from sparkgap.backends import catalogue, xla

from .devices import parse_devices, parse_units
from .namespace import (
    FOR_FABRIC,
    FOR_TRAINER,
    Accelerator,
    MisconfigurationException,
    ParallelStrategy,
    Trainer,
    rank_zero_info,
    rank_zero_warn,
)
from .private import connectors

connectors.watch()


class DeviceAccelerator(Accelerator):
    """What the accelerators of all backends have in common."""

    exported_by = (FOR_TRAINER, FOR_FABRIC)
    backend: ClassVar[Any]
    _usual_strategy: ClassVar[str] = "auto_strategy"
    _has_advised = False

    @override
    def setup_device(self, device: torch.device) -> None:
        if device.type != self.backend.device_type and device.type != self.backend.device_at().type:
            raise MisconfigurationException(
                f"{type(self).__name__} needs a device of type {self.backend.device_at().type!r}, but the "
                f"strategy's is {str(device)!r}. {self._remedy()}"
            )
        self.backend.require()
        if not self._has_advised and (advice := self.backend.advice()):
            self._has_advised = True
            rank_zero_info(f"sparkgap: {advice}")

    @override
    def setup(self, trainer: Trainer) -> None:
        if hasattr(trainer.strategy, "_topology_class"):
            return
        problem = f"{type(trainer.strategy).__name__} does not know how to drive {type(self).__name__}'s devices"
        if isinstance(trainer.strategy, ParallelStrategy):
            raise MisconfigurationException(f"{problem}, and would not combine the gradients. {self._remedy()}")
        rank_zero_warn(f"{problem}: the run may be slow and differ from the CPU's. {self._remedy()}")

    @override
    def teardown(self) -> None:
        """The runtime lives as long as the process."""

    @classmethod
    @override
    def auto_device_count(cls) -> int:
        return cls.backend.count()

    @classmethod
    @override
    def is_available(cls) -> bool:
        return cls.auto_device_count() > 0

    @classmethod
    @override
    def name(cls) -> str:
        return cls.backend.name

    @classmethod
    @override
    def register_accelerators(cls, accelerator_registry: Any) -> None:
        accelerator_registry.register(cls.name(), cls, description=cls.__name__, override=True)

    def _adapt_flags(self, flags: connectors.Flags) -> None:
        """Lightning is about to refuse an accelerator that is not available, and would not say why."""
        try:
            if not self.is_available():
                self.backend.require()
        except (ImportError, RuntimeError) as error:
            raise MisconfigurationException(f"`{type(self).__name__}` is not available. {error}") from error

    def _check_device(self, device: torch.device | str | int) -> torch.device:
        device = torch.device(self.backend.device_type, device) if isinstance(device, int) else torch.device(device)
        self.setup_device(device)
        return device

    def _remedy(self) -> str:
        return (
            f"Pass strategy={FOR_TRAINER}.{self._usual_strategy}() (for Fabric, from {FOR_FABRIC}), "
            "or call sparkgap.register() first."
        )


class XLAAccelerator(DeviceAccelerator):
    """Any XLA device that JAX or torch_xla drives: TPU, CPU, GPU or a plug-in. `PJRT_DEVICE` chooses among them."""

    backend: ClassVar[Any] = catalogue.backend("xla")
    _usual_strategy = "SingleDeviceXLAStrategy"

    def __init__(self) -> None:
        self.backend.load()
        self._said_host_memory = False

    @override
    def get_device_stats(self, device: torch.device | str | int) -> dict[str, Any]:
        """Memory in MB of 2**20 bytes, and the number of programs that this process has compiled."""
        memory = self.backend.memory(self._check_device(device))
        if (memory is None or memory.of_host) and not self._said_host_memory:
            self._said_host_memory = True
            outcome = ", so these are the host's" if memory else " in this run, so the statistics have none"
            rank_zero_warn(f"XLA's {self.backend.kind()} backend keeps no memory figures{outcome}.")
        figures = {**memory.figures(), "host memory figures": int(memory.of_host)} if memory else {}
        return {**figures, "compile count": xla.library().compiles()}

    @classmethod
    @override
    def parse_devices(cls, devices: Any) -> int | list[int]:
        """Return a count, or a list of one index."""
        return parse_devices(devices, cls.auto_device_count(), cls.name().upper())

    @classmethod
    @override
    def get_parallel_devices(cls, devices: Any) -> list[torch.device]:
        parsed = cls.parse_devices(devices)
        indices = range(parsed) if isinstance(parsed, int) else parsed
        return [torch.device(cls.backend.device_at().type, index) for index in indices]


class TPUAccelerator(XLAAccelerator):
    """XLA on TPUs. It is available only where chips are attached, so it never trains on the CPU instead."""

    backend = catalogue.backend("tpu")


class EagerAccelerator(DeviceAccelerator):
    """Devices that torch drives itself, one in each process."""

    def __init__(self) -> None:
        catalogue.backend("xla").count()  # This keeps Lightning's own probe of torch_xla off the metadata host.

    @override
    def get_device_stats(self, device: torch.device | str | int) -> dict[str, Any]:
        """The figures of this process's device, or none if there is no device."""
        if not self.is_available():
            return {}
        self._check_device(device)
        return self.backend.stats()

    @classmethod
    def get_device_name(cls) -> str:
        """The kind of hardware, or "" if there is none. Asking Gaudi for it claims a card."""
        return cls.backend.kind() if cls.is_available() else ""

    @classmethod
    @override
    def parse_devices(cls, devices: Any) -> int | list[int]:
        """Return a count, or a list of the vendor's own numbers for devices."""
        return parse_units(devices, cls.backend)

    @classmethod
    @override
    def get_parallel_devices(cls, devices: Any) -> list[torch.device]:
        """An index here is the vendor's number. Within its process, each device has the index 0."""
        parsed = cls.parse_devices(devices)
        if isinstance(parsed, int):
            return [torch.device(cls.backend.device_type)] * parsed
        return [torch.device(cls.backend.device_type, unit) for unit in parsed]


class HPUAccelerator(EagerAccelerator):
    """Intel Gaudi cards, in eager or lazy mode."""

    backend = catalogue.backend("hpu")
    _usual_strategy = "SingleHPUStrategy"


class TorchTPUAccelerator(EagerAccelerator):
    """TPUs, through Google's `torch_tpu`."""

    backend: ClassVar[Any] = catalogue.backend("torch_tpu")
    _usual_strategy = "SingleTorchTPUStrategy"


@functools.cache
def class_of(name: str) -> type[DeviceAccelerator]:
    """The accelerator for a device of the catalogue. One that is not declared above is made here."""
    backend = catalogue.backend(name)
    for declared in globals().values():
        if isinstance(declared, type) and vars(declared).get("backend") is backend:
            return declared
    made = type(
        f"{name.title().replace('_', '')}Accelerator", (EagerAccelerator,), {"backend": backend, "__module__": __name__}
    )
    return globals().setdefault(made.__name__, made)  # Pickle looks for it there.


def named(name: str) -> DeviceAccelerator:
    """Make an accelerator. "tpu" means whichever library for TPUs is installed."""
    if name == "tpu" and not TPUAccelerator.auto_device_count() and TorchTPUAccelerator.backend.is_installed():
        return TorchTPUAccelerator()
    try:
        return class_of(name)()
    except ModuleNotFoundError as error:
        if name != "tpu":
            raise
        raise ModuleNotFoundError(
            f"{error}. Or install torch_tpu, with the `torch-tpu` extra.", name=error.name
        ) from error
