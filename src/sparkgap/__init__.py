"""Correct and fast PyTorch Lightning training on XLA devices."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sparkgap.plugins import (
        SingleDeviceXLAStrategy,
        TPUAccelerator,
        XLAAccelerator,
        XLACheckpointIO,
        XLAPrecision,
    )

__all__ = ["SingleDeviceXLAStrategy", "TPUAccelerator", "XLAAccelerator", "XLACheckpointIO", "XLAPrecision"]


def __getattr__(name: str) -> Any:
    # Lightning takes seconds to import, so it loads with the first name that needs it.
    if name in __all__:
        return getattr(import_module("sparkgap.plugins"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
