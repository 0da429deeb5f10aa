"""sparkgap for `lightning.fabric`."""

# ruff: noqa: F401

from typing import TYPE_CHECKING

import sparkgap

if TYPE_CHECKING:
    from sparkgap import register
    from sparkgap.dry_run.call import preflight
    from sparkgap.padding import PadToBuckets
    from sparkgap.plugins.accelerator import HPUAccelerator, TorchTPUAccelerator, TPUAccelerator, XLAAccelerator
    from sparkgap.plugins.checkpoint_io import XLACheckpointIO
    from sparkgap.plugins.fabric.choices import auto_strategy
    from sparkgap.plugins.fabric.eager import (
        HPUDDPStrategy,
        HPUFSDPStrategy,
        SingleHPUStrategy,
        SingleTorchTPUStrategy,
        TorchTPUDDPStrategy,
        TorchTPUFSDPStrategy,
    )
    from sparkgap.plugins.fabric.precision import XLAPrecision
    from sparkgap.plugins.fabric.replayed import replay
    from sparkgap.plugins.fabric.xla import SingleDeviceXLAStrategy, XLAStrategy
    from sparkgap.plugins.profiler import XLAProfiler

__all__ = [*sparkgap.__all__, "replay"]
__getattr__, __dir__ = sparkgap._lazily(globals(), "sparkgap.plugins.fabric")
