"""The `devices=` argument."""

import re
from typing import Any

from sparkgap.backends.eager import EagerBackend


def parse_devices(devices: Any, available: int, kind: str) -> int | list[int]:
    """Return a count, or a list of one index."""
    value = _from_text(devices)
    if not available:
        raise ValueError(f"devices={devices!r} cannot be used: this host has no {kind} device.")
    if type(value) is int and value in (-1, 1, available):
        return available if value == -1 else value
    if isinstance(value, list | tuple) and len(value) == 1 and type(value[0]) is int and 0 <= value[0] < available:
        return list(value)
    several = f'{available} {kind} devices. Pass 1, {available}, -1, "auto", or one index from [0] to [{available - 1}]'
    choices = several if available > 1 else f'1 {kind} device. Pass 1, -1, "auto", or [0]'
    raise ValueError(f"devices={devices!r} cannot be used: this host has {choices}.")


def parse_units(devices: Any, backend: EagerBackend) -> int | list[int]:
    """Return a count, or a list of the vendor's own numbers for devices."""
    backend.require()
    units, value = backend.units(), _from_text(devices)
    if type(value) is int and (value == -1 or 1 <= value <= len(units)):
        return len(units) if value == -1 else value
    if isinstance(value, list | tuple) and value and all(type(unit) is int for unit in value):
        is_distinct = len(set(value) & set(units)) == len(value)
        if is_distinct and (backend.can_pick_units or list(value) == units[: len(value)]):
            return list(value)
    lists = f", or a list of some of the modules {units}" if backend.can_pick_units else ""
    raise ValueError(
        f"devices={devices!r} cannot be used: this process may use {len(units)} {backend.label}(s). "
        f'Pass a count up to {len(units)}, -1, "auto"{lists}.'
    )


def _from_text(devices: Any) -> Any:
    if not isinstance(devices, str):
        return devices
    if devices.strip() == "auto":
        return -1
    if not re.fullmatch(r"\s*-?[0-9]+\s*(,\s*-?[0-9]+\s*)*(,\s*)?", devices):
        return devices
    return [int(number) for number in re.findall("-?[0-9]+", devices)] if "," in devices else int(devices)
