"""Checkpoints of CPU tensors."""

import copy
from pathlib import Path
from typing import Any

from lightning_utilities import apply_to_collection
from torch import Tensor
from typing_extensions import override

from .namespace import TorchCheckpointIO


class XLACheckpointIO(TorchCheckpointIO):
    """Writes ordinary Lightning checkpoints, which load without torch_xla."""

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        super().save_checkpoint(on_host(checkpoint), path, storage_options)


def on_host(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the checkpoint with CPU copies of its device tensors."""
    return apply_to_collection(copy.copy(checkpoint), Tensor, Tensor.cpu)
