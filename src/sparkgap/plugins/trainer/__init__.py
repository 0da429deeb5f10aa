"""The public names for Trainer."""

from sparkgap.padding import PadToBuckets
from sparkgap.registration import register

from ..accelerator import TPUAccelerator, XLAAccelerator
from ..checkpoint_io import XLACheckpointIO
from .precision import XLAPrecision
from .strategy import SingleDeviceXLAStrategy, auto_strategy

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
