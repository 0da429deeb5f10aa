"""The `devices=` argument."""

import re
from typing import Any


def parse_devices(devices: Any, available: int, kind: str) -> int | list[int]:
    """Return a count, or a list of one index."""
    value = devices
    if isinstance(devices, str):
        text = devices.strip()
        if match := re.fullmatch(r"(-?[0-9]+)\s*(,?)", text):
            value = [int(match[1])] if match[2] else int(match[1])
        elif text == "auto":
            value = -1
    if not available:
        raise ValueError(f"devices={devices!r} cannot be used: this host has no {kind} device.")
    if type(value) is int and value in (-1, 1, available):
        return available if value == -1 else value
    if isinstance(value, list | tuple) and len(value) == 1 and type(value[0]) is int and 0 <= value[0] < available:
        return list(value)
    if available == 1:
        choices = f'1 {kind} device. Pass 1, -1, "auto", or [0]'
    else:
        choices = (
            f'{available} {kind} devices. Pass 1, {available}, -1, "auto", or one index from [0] to [{available - 1}]'
        )
    raise ValueError(f"devices={devices!r} cannot be used: this host has {choices}.")
