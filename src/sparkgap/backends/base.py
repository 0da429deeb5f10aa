"""What the rest of sparkgap may ask of a family of devices."""

from typing import ClassVar, Protocol

import torch

from sparkgap.engines.base import Device, Memory


class Backend(Protocol):
    """A family of devices. Only `start`, `kind` and `memory` may claim one."""

    name: ClassVar[str]
    device_type: ClassVar[str]

    def load(self) -> None:
        """Import the vendor's library, or raise an error that names the fix."""

    def require(self) -> None:
        """Raise an error that names the fix, unless a device can be started."""

    def count(self) -> int:
        """Count this host's devices. Never raises."""

    def kind(self) -> str:
        """Name the hardware, for people to read."""

    def is_chip(self) -> bool:
        """Whether the devices that `count` found are hardware of their own, rather than the host's CPU."""

    def advice(self) -> str | None:
        """What to say at the start of a run about a setting that decides its speed."""

    def start(self, index: int) -> Device: ...

    def memory(self, device: torch.device) -> Memory | None:
        """None for a chip that gives no figures."""
