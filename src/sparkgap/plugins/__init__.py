"""The classes that plug into Lightning."""

from .accelerator import TPUAccelerator, XLAAccelerator
from .checkpoint_io import XLACheckpointIO
from .precision import XLAPrecision
from .strategy import SingleDeviceXLAStrategy

__all__ = ["SingleDeviceXLAStrategy", "TPUAccelerator", "XLAAccelerator", "XLACheckpointIO", "XLAPrecision"]
