"""Checkpoints of CPU tensors, written atomically."""

import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import torch
from typing_extensions import override

from sparkgap.state import placement, sharded_checkpoint, storage

from .namespace import FOR_FABRIC, FOR_TRAINER, CheckpointIO, TorchCheckpointIO, fabric, rank_zero_warn
from .private import checkpoints
from .private.wrappers import WrappingCheckpointIO


class XLACheckpointIO(TorchCheckpointIO):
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


def check(strategy: Any, io: CheckpointIO) -> None:
    """Refuse a plug-in that an XLA strategy does not work with."""
    if not (isinstance(io, XLACheckpointIO | WrappingCheckpointIO) or is_users_own(io)):
        raise TypeError(
            f"{type(strategy).__name__} can only work with the `XLACheckpointIO` plugin, found {io!r}. "
            f"Subclass {strategy.exported_by[0]}.XLACheckpointIO or TorchCheckpointIO, or use a wrapper such as "
            "AsyncCheckpointIO."
        )


def check_for_shards(io: CheckpointIO, storage_options: Any) -> None:
    if storage_options is not None:
        raise TypeError(f"storage_options={storage_options!r} has no meaning for a sharded checkpoint. Leave it out.")
    if is_users_own(io):
        rank_zero_warn(
            f"{type(io).__name__} has no part in a sharded checkpoint, of which no host holds the whole. "
            "Pass state_dict_type='full' to have it write."
        )


def fill_wrappers(io: CheckpointIO | None, default: CheckpointIO) -> None:
    """Give a wrapper that wraps nothing yet the strategy's own plug-in."""
    while isinstance(io, WrappingCheckpointIO):
        io.checkpoint_io = io.checkpoint_io or default
        io = io.checkpoint_io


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
