"""Correct and fast PyTorch Lightning training on XLA devices, Intel Gaudi and TorchTPU."""

from typing import TYPE_CHECKING

from sparkgap.core import exports
from sparkgap.registration import register

if TYPE_CHECKING:
    from sparkgap.plugins.trainer import (
        HPUAccelerator,
        HPUDDPStrategy,
        PadToBuckets,
        SingleDeviceXLAStrategy,
        SingleHPUStrategy,
        SingleTorchTPUStrategy,
        TorchTPUAccelerator,
        TorchTPUDDPStrategy,
        TPUAccelerator,
        XLAAccelerator,
        XLACheckpointIO,
        XLAPrecision,
        XLAStrategy,
        auto_strategy,
        preflight,
    )

__all__ = [
    "HPUAccelerator",
    "HPUDDPStrategy",
    "PadToBuckets",
    "SingleDeviceXLAStrategy",
    "SingleHPUStrategy",
    "SingleTorchTPUStrategy",
    "TPUAccelerator",
    "TorchTPUAccelerator",
    "TorchTPUDDPStrategy",
    "XLAAccelerator",
    "XLACheckpointIO",
    "XLAPrecision",
    "XLAStrategy",
    "auto_strategy",
    "preflight",
    "register",
]
__getattr__, __dir__ = exports.lazily(globals(), "sparkgap.plugins.trainer")
