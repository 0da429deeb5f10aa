"""Lightning's public names."""

from lightning.fabric.plugins import CheckpointIO, TorchCheckpointIO
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import HalfPrecision, Precision
from lightning.pytorch.strategies import ParallelStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.exceptions import MisconfigurationException

__all__ = [
    "Accelerator",
    "Callback",
    "CheckpointIO",
    "HalfPrecision",
    "LightningModule",
    "MisconfigurationException",
    "ParallelStrategy",
    "Precision",
    "SingleDeviceStrategy",
    "TorchCheckpointIO",
    "Trainer",
    "rank_zero_info",
    "rank_zero_warn",
]
