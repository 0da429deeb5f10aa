"""Checkpoints of CPU tensors."""

from pathlib import Path
from typing import Any

from typing_extensions import override

from . import placement
from .namespace import TorchCheckpointIO


class XLACheckpointIO(TorchCheckpointIO):
    """Writes ordinary Lightning checkpoints, which load without torch_xla."""

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        on_host = placement.host_copy(checkpoint, lambda tensors: [tensor.cpu() for tensor in tensors])
        super().save_checkpoint(on_host, path, storage_options)
