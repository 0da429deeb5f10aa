"""Accelerators: a backend behind Lightning's interface."""

from typing import Any, ClassVar

import torch
from typing_extensions import override

from sparkgap.backends.base import Backend
from sparkgap.backends.xla import TPUBackend, XLABackend

from .devices import parse_devices
from .mixing import NamesItsImport
from .namespace import (
    FOR_FABRIC,
    FOR_TRAINER,
    Accelerator,
    MisconfigurationException,
    ParallelStrategy,
    Trainer,
    rank_zero_warn,
)

_MB = 2**20
_REMEDY = (
    f"Pass strategy={FOR_TRAINER}.SingleDeviceXLAStrategy() (for Fabric, from {FOR_FABRIC}), "
    "or call sparkgap.register() first."
)


class XLAAccelerator(NamesItsImport, Accelerator):
    """Any PJRT device that torch_xla drives: TPU, CPU, Neuron or a plug-in. `PJRT_DEVICE` chooses among them."""

    exported_by = (FOR_TRAINER, FOR_FABRIC)
    backend: ClassVar[Backend] = XLABackend()

    def __init__(self) -> None:
        self.backend.load()
        self._said_host_memory = False

    @override
    def setup_device(self, device: torch.device) -> None:
        if device.type != self.backend.device_type:
            raise MisconfigurationException(
                f"{type(self).__name__} needs an {self.backend.device_type!r} device, but the strategy's is "
                f"{str(device)!r}. {_REMEDY}"
            )
        self.backend.require()

    @override
    def setup(self, trainer: Trainer) -> None:
        from .one_device import OneDevice

        if isinstance(trainer.strategy, OneDevice):
            return
        problem = f"{type(trainer.strategy).__name__} does not know how to drive an XLA device"
        if isinstance(trainer.strategy, ParallelStrategy):
            raise MisconfigurationException(f"{problem}, and would not combine the gradients. {_REMEDY}")
        rank_zero_warn(f"{problem}: the run will be slow and may differ from the CPU's. {_REMEDY}")

    @override
    def teardown(self) -> None:
        """The runtime lives as long as the process."""

    @override
    def get_device_stats(self, device: torch.device | str | int) -> dict[str, Any]:
        """Memory in MB of 2**20 bytes, and the number of programs that this process has compiled."""
        device = torch.device(self.backend.device_type, device) if isinstance(device, int) else torch.device(device)
        self.setup_device(device)
        memory = self.backend.memory(device)
        if memory.of_host and not self._said_host_memory:
            self._said_host_memory = True
            rank_zero_warn(f"XLA's {self.backend.kind()} backend keeps no memory figures, so these are the host's.")
        return {
            "avg. free memory (MB)": memory.free / _MB,
            "avg. peak memory (MB)": memory.peak / _MB,
            "memory in use (MB)": memory.used / _MB,
            "memory limit (MB)": memory.limit / _MB,
            "host memory figures": int(memory.of_host),
            "compile count": self.backend.compiles(),
        }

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


class TPUAccelerator(XLAAccelerator):
    """XLA on TPUs. It is available only where chips are attached, so it never trains on the CPU instead."""

    backend = TPUBackend()


ACCELERATORS = {accelerator.name(): accelerator for accelerator in (TPUAccelerator, XLAAccelerator)}
"""By name, in order of preference."""


def attached_chip() -> str | None:
    """Name the accelerator for the best chip on this host. XLA's CPU backend is no chip."""
    for name, accelerator in ACCELERATORS.items():
        if accelerator.is_available() and accelerator.backend.is_chip():
            return name
    return None
