"""A backend says which devices of one family exist, and how to claim one."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch

from sparkgap.engines.base import Engine, Memory


class Backend(ABC):
    """Only `start`, `kind` and `memory` may claim a device."""

    name: ClassVar[str]
    """Its key in the catalogue."""
    device_type: ClassVar[str]
    can_replay: ClassVar[bool] = True
    """Whether its compiler takes a whole step."""
    always_compiles: ClassVar[bool] = False
    """Whether `start` returns an engine that can replay. Other devices replay only if they are asked to."""
    distributions: ClassVar[tuple[str, ...]] = ()
    variables: ClassVar[tuple[str, ...]] = ()
    """The vendor's packages, and how its environment variables begin, for `sparkgap doctor`."""

    @abstractmethod
    def load(self) -> None:
        """Import the vendor's library, or raise an error that names the fix."""

    @abstractmethod
    def require(self) -> None:
        """Raise an error that names the fix, unless a device can be started."""

    def count(self) -> int:
        """Count this host's devices. Never raises."""
        try:
            self.load()
            return self._count()
        except Exception:  # `require` reports the cause to whoever asks for a device.
            return 0

    @abstractmethod
    def _count(self) -> int: ...

    @abstractmethod
    def kind(self) -> str:
        """Name the hardware, for people to read."""

    def device_at(self, index: int = 0) -> torch.device:
        """What torch calls the device with that index."""
        return torch.device(self.device_type, index)

    def is_automatic(self) -> bool:
        """Whether `accelerator="auto"` may choose it."""
        return self.is_chip()

    def is_chip(self) -> bool:
        """Whether the devices that `count` found are hardware of their own, rather than the host's CPU."""
        return True

    def advice(self) -> str | None:
        """What to say at the start of a run about a setting that decides its speed."""
        return None

    def claimed(self) -> AbstractContextManager[Any]:
        """Held for the length of a run. It raises if another run is in the way."""
        return nullcontext()

    @abstractmethod
    def start(self, index: int | None = None) -> Engine:
        """Claim one device, and return the engine for it."""

    def held_engine(self) -> Engine | None:
        """The engine of a device that this process still holds after a run, if that has a generator of its own."""
        return None

    @abstractmethod
    def memory(self, device: torch.device) -> Memory | None:
        """None for a chip that gives no figures."""
