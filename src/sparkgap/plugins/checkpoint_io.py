"""Checkpoints of CPU tensors, written atomically."""

import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import torch
from typing_extensions import override

from sparkgap.state import placement, sharded_checkpoint, storage

from .lightning_private import WrappingCheckpointIO
from .mixing import NamesItsImport
from .namespace import FOR_FABRIC, FOR_TRAINER, CheckpointIO, TorchCheckpointIO, fabric
from .private import checkpoints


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
        with storage.explaining(str(path)):
            # In lazy mode, Gaudi's library replaces `torch.save` with one that unties weights and needs its own loader.
            storage.write_atomically(str(path), partial(torch.serialization.save, on_host(checkpoint)))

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


def on_host(checkpoint: dict[str, Any]) -> dict[str, Any]:
    copied: dict[str, Any] = placement.host_copy(checkpoint, lambda tensors: [tensor.cpu() for tensor in tensors])
    return copied


def is_users_own(io: CheckpointIO | None) -> bool:
    """Whether this is, or wraps, a subclass of TorchCheckpointIO from neither Lightning nor sparkgap."""
    if isinstance(io, WrappingCheckpointIO):
        return is_users_own(io.checkpoint_io)
    is_known = type(io) is TorchCheckpointIO or isinstance(io, XLACheckpointIO | fabric.plugins.XLACheckpointIO)
    return isinstance(io, TorchCheckpointIO) and not is_known


def for_path(io: CheckpointIO, path: str | Path) -> CheckpointIO:
    """The plug-in that reads or removes `path`. The user's own has not written a sharded directory."""
    is_ours = is_users_own(io) and sharded_checkpoint.is_directory(str(path), must_be_whole=True)
    return XLACheckpointIO() if is_ours else io


def _load_if_sharded(path: str, map_location: Any, weights_only: bool | None) -> dict[str, Any] | None:
    if not sharded_checkpoint.is_directory(path, must_be_whole=True):
        return None
    device = map_location if isinstance(map_location, str | torch.device) else "cpu"
    checkpoint: dict[str, Any] = placement.map_tensors(
        sharded_checkpoint.load(path, weights_only), lambda t: t.to(device)
    )
    return checkpoint


def _size_if_incomplete(url: str) -> int | None:
    """A checkpoint is a zip archive, whose index comes last."""
    try:
        with fsspec.open(url, "rb", expand=False) as file:
            return None if zipfile.is_zipfile(file) else int(file.seek(0, 2))
    except (OSError, ValueError, ImportError):
        return None


# `load_from_checkpoint` asks no plug-in, and often runs before a strategy is made.
checkpoints.extend_load_from_checkpoint(_load_if_sharded)
