"""The public names for Fabric."""

from sparkgap.dry_run.call import preflight
from sparkgap.padding import PadToBuckets
from sparkgap.registration import register

from ..accelerator import HPUAccelerator, TorchTPUAccelerator, TPUAccelerator, XLAAccelerator
from ..checkpoint_io import XLACheckpointIO
from .choices import auto_strategy
from .eager import HPUDDPStrategy, SingleHPUStrategy, SingleTorchTPUStrategy, TorchTPUDDPStrategy
from .precision import XLAPrecision
from .replayed import replay
from .xla import SingleDeviceXLAStrategy, XLAStrategy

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
    "replay",
]
