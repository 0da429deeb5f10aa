"""Correct and fast PyTorch Lightning training on XLA devices."""

from typing import TYPE_CHECKING

from sparkgap import exports
from sparkgap.registration import register

if TYPE_CHECKING:
    from sparkgap.plugins.trainer import (
        PadToBuckets,
        SingleDeviceXLAStrategy,
        TPUAccelerator,
        XLAAccelerator,
        XLACheckpointIO,
        XLAPrecision,
        auto_strategy,
    )

__all__ = [
    "PadToBuckets",
    "SingleDeviceXLAStrategy",
    "TPUAccelerator",
    "XLAAccelerator",
    "XLACheckpointIO",
    "XLAPrecision",
    "auto_strategy",
    "register",
]
__getattr__, __dir__ = exports.lazily(globals(), "sparkgap.plugins.trainer")
