"""One device."""

from typing import Any

import torch
from typing_extensions import override

from sparkgap.engines.base import Engine

from ..namespace import MisconfigurationException, rank_zero_info, rank_zero_warn
from .base import Topology


class OneOfHost(Topology):
    """One of the XLA devices, all of which a process sees, each under an index of its own."""

    index: int | None = None
    """The one that the strategy was given."""

    @override
    def configure(self, device: Any) -> dict[str, Any]:
        self.index = _parse_index(device, self.backend.device_at().type)
        self.backend.require_single()
        if self.index is not None and self.index >= (count := self.backend.count()):
            raise ValueError(f"device={device!r} cannot be used: this host has {count} XLA device(s), from index 0.")
        self.position = self.index or 0
        return {"device": torch.device(self.backend.device_type, self.position)}  # A pickle may meet another engine.

    @override
    def choose(self, devices: list[torch.device]) -> list[torch.device]:
        index = devices[0].index if devices else 0
        if self.index is None:
            self.position = index
            _warn_of_idle(self.root_device, len(devices), "XLA devices", "XLAStrategy")
        elif index not in (0, self.index):
            raise MisconfigurationException(
                f"The strategy has device={self.index}, which contradicts devices=[{index}]. Pass only one."
            )
        return []

    @override
    def start(self) -> Engine:
        backend = self._strategy.accelerator.backend  # That for TPUs refuses any other device.
        engine = backend.start(self.position)
        rank_zero_info(f"sparkgap: using {engine.device} ({backend.kind()}), 1 of {backend.count()} XLA device(s)")
        return engine


class OneUnit(Topology):
    """A device that a process claims for itself. Whichever it is, torch gives it the index 0."""

    unit: int | None = None
    """The vendor's number for it."""

    @override
    def configure(self, device: Any) -> dict[str, Any]:
        if device is not None:
            given = torch.device(self.backend.device_type, device) if isinstance(device, int) else torch.device(device)
            self._check_type(given)
            if given.index:
                picking = f", and pass devices=[{given.index}] to pick a module" if self.backend.can_pick_units else ""
                raise MisconfigurationException(
                    f"device={device!r} cannot be used: a process drives one {self.backend.label}, whose index is 0. "
                    f"Leave the device out{picking}."
                )
        return {"device": self.root_device}

    @override
    def choose(self, devices: Any) -> Any:
        self.unit = devices[0].index if devices else None
        _warn_of_idle(self.root_device, len(devices), f"{self.backend.label}s", "the DDP strategy")
        return []

    @override
    def start(self) -> Engine:
        engine = self.backend.start(self.unit)
        rank_zero_info(f"sparkgap: using {self.backend.device_type} ({self.backend.kind()})")
        if caveat := self.backend.caveat():
            rank_zero_warn(caveat)
        return self.backend.replaying() if self._strategy.replay else engine

    def _check_type(self, device: torch.device) -> None:
        if device.type != self.backend.device_type:
            raise MisconfigurationException(
                f"{type(self._strategy).__name__} needs a device of type {self.backend.device_type!r}, and got "
                f"{str(device)!r}. Leave the device out."
            )


def _warn_of_idle(used: torch.device, count: int, kind: str, alternative: str) -> None:
    if count > 1:
        rank_zero_warn(
            f"Only {used} of the {count} {kind} will be used, so the global batch is one loader batch, not {count}. "
            f"Pass devices=1, or use {alternative}."
        )


def _parse_index(device: Any, device_type: str) -> int | None:
    parsed = device
    if isinstance(device, str):
        try:
            parsed = int(device) if device.strip().isdecimal() else torch.device(device.strip())
        except RuntimeError:
            parsed = device
    if isinstance(parsed, torch.device) and parsed.type in (device_type, "xla"):
        return parsed.index
    if parsed is None or (type(parsed) is int and parsed >= 0):
        return parsed
    raise ValueError(f"device={device!r} is not an XLA device. Pass an index such as 0, or '{device_type}:0'.")
