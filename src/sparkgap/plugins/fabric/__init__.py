"""The public names for Fabric."""

from sparkgap.padding import PadToBuckets
from sparkgap.registration import register

from ..accelerator import TPUAccelerator, XLAAccelerator
from ..checkpoint_io import XLACheckpointIO
from .precision import XLAPrecision
from .replayed import replay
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
    "replay",
]
