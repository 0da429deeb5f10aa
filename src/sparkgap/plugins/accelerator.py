"""Accelerators: a backend behind Lightning's interface."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from typing_extensions import override

from sparkgap.backends.base import Backend
from sparkgap.backends.eager import EagerBackend
from sparkgap.backends.hpu import HPUBackend
from sparkgap.backends.torch_tpu import TorchTPUBackend
from sparkgap.backends.xla import TPUBackend, XLABackend

from . import lightning_private
from .devices import parse_devices, parse_units
from .mixing import NamesItsImport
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


class DeviceAccelerator(NamesItsImport, Accelerator):
    """What the accelerators of all backends have in common."""

    exported_by = (FOR_TRAINER, FOR_FABRIC)
    backend: ClassVar[Backend]
    _usual_strategy: ClassVar[str]

    @override
    def setup_device(self, device: torch.device) -> None:
        if device.type != self.backend.device_type:
            raise MisconfigurationException(
                f"{type(self).__name__} needs a device of type {self.backend.device_type!r}, but the strategy's is "
                f"{str(device)!r}. {self._remedy()}"
            )
        self.backend.require()

    @override
    def setup(self, trainer: Trainer) -> None:
        from .strategy import DeviceStrategy

        if isinstance(trainer.strategy, DeviceStrategy):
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
        if cls.auto_device_count() > 0:
            return True
        if type(lightning_private.accelerator_being_checked()) is cls:
            # Lightning is about to refuse this accelerator, and would not say why.
            try:
                cls.backend.require()
            except (ImportError, RuntimeError) as error:
                raise MisconfigurationException(f"`{cls.__name__}` is not available. {error}") from error
        return False

    @classmethod
    @override
    def name(cls) -> str:
        return cls.backend.name

    @classmethod
    @override
    def register_accelerators(cls, accelerator_registry: Any) -> None:
        accelerator_registry.register(cls.name(), cls, description=cls.__name__, override=True)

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
    """Any PJRT device that torch_xla drives: TPU, CPU, Neuron or a plug-in. `PJRT_DEVICE` chooses among them."""

    backend: ClassVar[XLABackend] = XLABackend()
    _usual_strategy = "SingleDeviceXLAStrategy"

    def __init__(self) -> None:
        self.backend.load()
        self._said: set[str] = set()

    @override
    def setup_device(self, device: torch.device) -> None:
        super().setup_device(device)
        if advice := self.backend.advice():
            self._say_once(rank_zero_info, f"sparkgap: {advice}")

    @override
    def get_device_stats(self, device: torch.device | str | int) -> dict[str, Any]:
        """Memory in MB of 2**20 bytes, and the number of programs that this process has compiled."""
        memory = self.backend.memory(self._check_device(device))
        if memory is None or memory.of_host:
            outcome = ", so these are the host's" if memory else " in this run, so the statistics have none"
            self._say_once(rank_zero_warn, f"XLA's {self.backend.kind()} backend keeps no memory figures{outcome}.")
        figures = {**memory.figures(), "host memory figures": int(memory.of_host)} if memory else {}
        return {**figures, "compile count": self.backend.compiles()}

    def _say_once(self, say: Callable[[str], Any], text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            say(text)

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
        return [torch.device(cls.backend.device_type, index) for index in indices]


class TPUAccelerator(XLAAccelerator):
    """XLA on TPUs. It is available only where chips are attached, so it never trains on the CPU instead."""

    backend = TPUBackend()


class EagerAccelerator(DeviceAccelerator):
    """Devices that torch drives itself, one in each process."""

    backend: ClassVar[EagerBackend]

    def __init__(self) -> None:
        XLAAccelerator.backend.count()  # This keeps Lightning's own probe of torch_xla off the metadata host.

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

    backend = HPUBackend()
    _usual_strategy = "SingleHPUStrategy"


class TorchTPUAccelerator(EagerAccelerator):
    """TPUs, through Google's `torch_tpu`."""

    backend = TorchTPUBackend()
    _usual_strategy = "SingleTorchTPUStrategy"


ACCELERATORS: dict[str, type[DeviceAccelerator]] = {
    accelerator.name(): accelerator
    for accelerator in (TPUAccelerator, TorchTPUAccelerator, HPUAccelerator, XLAAccelerator)
}
"""By name, in order of preference."""


def attached_chip() -> str | None:
    """Name the accelerator for the best chip on this host. XLA's CPU backend is no chip."""
    for name, accelerator in ACCELERATORS.items():
        if accelerator.auto_device_count() and accelerator.backend.is_chip():
            return name
    return None


def named(name: str) -> DeviceAccelerator:
    """Make an accelerator. "tpu" means whichever library for TPUs is installed."""
    if name == "tpu" and not TPUAccelerator.auto_device_count() and TorchTPUAccelerator.backend.is_installed():
        return TorchTPUAccelerator()
    try:
        return ACCELERATORS[name]()
    except ModuleNotFoundError as error:
        if name != "tpu":
            raise
        raise ModuleNotFoundError(
            f"{error}. Or install torch_tpu, with the `torch-tpu` extra.", name=error.name
        ) from error
