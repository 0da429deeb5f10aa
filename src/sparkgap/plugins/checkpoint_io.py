"""Checkpoints of CPU tensors, written atomically."""

import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import torch
from typing_extensions import override

from sparkgap.state import placement, sharded_checkpoint, storage

from .mixing import NamesItsImport
from .namespace import FOR_FABRIC, FOR_TRAINER, TorchCheckpointIO


class XLACheckpointIO(NamesItsImport, TorchCheckpointIO):
    """Writes ordinary Lightning checkpoints, which load without torch_xla. A failed write leaves the old file whole."""

    exported_by = (FOR_TRAINER, FOR_FABRIC)

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError(
                f"storage_options={storage_options!r} has no meaning for {type(self).__name__}. "
                "Configure the file system through fsspec, or override save_checkpoint."
            )
        on_host = placement.host_copy(checkpoint, lambda tensors: [tensor.cpu() for tensor in tensors])
        with storage.explaining(str(path)):
            # In lazy mode, Gaudi's library replaces `torch.save` with one that unties weights and needs its own loader.
            storage.write_atomically(str(path), partial(torch.serialization.save, on_host))

    @override
    def remove_checkpoint(self, path: str | Path) -> None:
        has_own_format = type(self).save_checkpoint is not XLACheckpointIO.save_checkpoint
        if has_own_format and not sharded_checkpoint.is_directory(str(path), must_be_whole=True):
            return super().remove_checkpoint(path)
        storage.remove(str(path))

    @override
    def load_checkpoint(
        self, path: str | Path, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        if sharded_checkpoint.is_directory(str(path)):
            return sharded_checkpoint.load(str(path), weights_only)
        try:
            return super().load_checkpoint(storage.readable(str(path)), map_location, weights_only)
        except Exception as error:
            size = _size_if_incomplete(str(path))
            if size is None:
                raise
            raise RuntimeError(
                f"{str(path)!r} ({size} bytes) is not a whole checkpoint: it is cut short, or of another format. "
                "Copy it again, or resume from an earlier checkpoint."
            ) from error


def _size_if_incomplete(url: str) -> int | None:
    """A checkpoint is a zip archive, whose index comes last."""
    try:
        with fsspec.open(url, "rb", expand=False) as file:
            return None if zipfile.is_zipfile(file) else int(file.seek(0, 2))
    except (OSError, ValueError, ImportError):
        return None
