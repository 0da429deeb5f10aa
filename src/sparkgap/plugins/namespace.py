"""Lightning's public names, from the package that this copy of the plug-ins serves."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING or not __name__.startswith("sparkgap.standalone."):
    from lightning import fabric, pytorch
else:
    import lightning_fabric as fabric
    import pytorch_lightning as pytorch

IMPORTS = {
    "lightning.pytorch": "sparkgap",
    "lightning.fabric": "sparkgap.fabric",
    "pytorch_lightning": "sparkgap.standalone",
    "lightning_fabric": "sparkgap.standalone.fabric",
}
"""The module that users import for each of Lightning's packages."""
FOR_TRAINER, FOR_FABRIC = IMPORTS[pytorch.__name__], IMPORTS[fabric.__name__]
FOLDERS = tuple(os.path.dirname(package.__file__ or "") + os.sep for package in (pytorch, fabric))

Accelerator = pytorch.accelerators.Accelerator
Callback = pytorch.Callback
DDPStrategy = pytorch.strategies.DDPStrategy
LightningModule = pytorch.LightningModule
ModelCheckpoint = pytorch.callbacks.ModelCheckpoint
ParallelStrategy = pytorch.strategies.ParallelStrategy
Precision = pytorch.plugins.Precision
Profiler = pytorch.profilers.Profiler
RichProgressBar = pytorch.callbacks.RichProgressBar
TQDMProgressBar = pytorch.callbacks.TQDMProgressBar
SingleDeviceStrategy = pytorch.strategies.SingleDeviceStrategy
Strategy = pytorch.strategies.Strategy
Trainer = pytorch.Trainer
TRAINER_REGISTRIES = (pytorch.accelerators.AcceleratorRegistry, pytorch.strategies.StrategyRegistry)

CheckpointIO = fabric.plugins.CheckpointIO
ClusterEnvironment = fabric.plugins.ClusterEnvironment
Fabric = fabric.Fabric
FabricDDPStrategy = fabric.strategies.DDPStrategy
FabricParallelStrategy = fabric.strategies.ParallelStrategy
FabricPrecision = fabric.plugins.Precision
FabricSingleDeviceStrategy = fabric.strategies.SingleDeviceStrategy
FabricStrategy = fabric.strategies.Strategy
HalfPrecision = fabric.plugins.HalfPrecision
TorchCheckpointIO = fabric.plugins.TorchCheckpointIO
FABRIC_REGISTRIES = (fabric.accelerators.ACCELERATOR_REGISTRY, fabric.strategies.STRATEGY_REGISTRY)

MisconfigurationException = pytorch.utilities.exceptions.MisconfigurationException
SIGTERMException = pytorch.utilities.exceptions.SIGTERMException
rank_zero_info = pytorch.utilities.rank_zero_info
rank_zero_warn = pytorch.utilities.rank_zero_warn
reset_seed = fabric.utilities.seed.reset_seed


def set_rank(rank: int) -> None:
    fabric.utilities.rank_zero_only.rank = pytorch.utilities.rank_zero_only.rank = rank  # type: ignore[attr-defined]
