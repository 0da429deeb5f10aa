"""A checkpoint as a directory of torch.distributed.checkpoint, to which each host writes its own shards."""

import io
import os
import posixpath
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from fsspec.core import url_to_fs
from torch import Tensor

from sparkgap.cluster.hosts import Hosts
from sparkgap.core import trees
from sparkgap.engines.base import MeshEngine
from sparkgap.state import agreement, contents, placement, storage

VERSION = 1
_NOTE = """\
This directory is one checkpoint, which sparkgap has written in shards. Keep no other files in it.

LightningModule.load_from_checkpoint reads it after:

    import sparkgap
    sparkgap.register()

A Trainer or Fabric resumes from it with a strategy of sparkgap's, or with plugins=[sparkgap.XLACheckpointIO()].

To make one ordinary file of it, which loads without sparkgap:

    io = sparkgap.XLACheckpointIO()
    io.save_checkpoint(io.load_checkpoint("THIS DIRECTORY"), "whole.ckpt")
"""
"""For whoever meets Lightning's IsADirectoryError in a process without sparkgap, and looks inside."""


def save(checkpoint: dict[str, Any], url: str, engine: MeshEngine | None, hosts: Hosts) -> None:
    """Write what lies on a mesh of XLA devices."""
    if engine:
        engine.flush()
        checkpoint = placement.host_copy(checkpoint, engine.download, only=engine.is_whole)
    outline, tensors = divide(checkpoint)
    if engine:
        outline = placement.host_copy(outline, engine.download)
    options = {"planner": engine.save_planner() if engine else None}
    write(outline, tensors, url, hosts.index == 0, hosts.gather, options, hosts.as_default_group)


def divide(checkpoint: dict[str, Any], kinds: tuple[type, ...] = (Tensor,)) -> tuple[Any, dict[str, Tensor]]:
    """The outline, which has a meta tensor for each one that is stored in shards, and those tensors by name."""
    tensors: dict[str, Tensor] = {}

    def set_aside(name: str, tensor: Tensor) -> Tensor:
        tensors[name] = tensor
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    return _replace(checkpoint, set_aside, kinds), tensors


def write(
    outline: Any,
    tensors: dict[str, Tensor],
    url: str,
    is_first: bool,
    gather: agreement.Gather,
    options: dict[str, Any],
    connected: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> None:
    """All processes call this. `options` are for torch.distributed.checkpoint, which runs within `connected()`."""

    def fill(folder: str) -> None:
        with connected(), _quietly():
            _write_shards(tensors, folder, options)
        if is_first:
            fs, path = url_to_fs(folder)
            fs.pipe_file(posixpath.join(path, contents.NOTE), _NOTE.encode())
            entry = {"version": VERSION, "checkpoint": outline}
            storage.write_atomically(
                posixpath.join(folder, contents.OUTLINE), lambda file: torch.serialization.save(entry, file)
            )

    with storage.explaining(url):
        storage.write_directory(url, fill, is_first, gather)


def is_directory(url: str, must_be_whole: bool = False) -> bool:
    if url.startswith(("http://", "https://")):
        return False
    fs, path = url_to_fs(storage.readable(url))
    return bool(fs.isdir(path)) and (not must_be_whole or contents.is_whole(fs, path))


def load(url: str, weights_only: bool | None) -> dict[str, Any]:
    """Read the whole checkpoint to the host, from where it goes to any mesh."""
    from torch.distributed import checkpoint as dcp

    url = storage.readable(url)
    fs, path = url_to_fs(url)
    tensors: dict[str, Tensor] = {}
    try:
        entry = torch.load(io.BytesIO(fs.cat_file(posixpath.join(path, contents.OUTLINE))), weights_only=weights_only)
        if entry.get("version") != VERSION:
            raise ValueError(
                f"{url!r} has the format version {entry.get('version')!r}, and this sparkgap reads version {VERSION}. "
                "Upgrade sparkgap, or load it with the strategy that wrote it."
            )
        checkpoint = _replace(
            entry["checkpoint"], lambda name, t: tensors.setdefault(name, torch.empty_like(t, device="cpu"))
        )
        with _quietly():
            dcp.load(tensors, checkpoint_id=url, no_dist=True)
    except (FileNotFoundError, EOFError, RuntimeError, dcp.CheckpointException) as error:
        raise RuntimeError(
            f"{url!r} is not a whole sharded checkpoint: a file in it is missing or cut short. "
            "Copy it again, or resume from an earlier checkpoint."
        ) from error
    return checkpoint


def _write_shards(tensors: dict[str, Tensor], url: str, options: dict[str, Any]) -> None:
    from torch.distributed import checkpoint as dcp

    class Writer(dcp.FileSystemWriter):
        def write_data(self, plan: Any, planner: Any) -> Any:
            try:
                return super().write_data(plan, planner)
            except RuntimeError as error:  # On its way to the other hosts, an error loses its context.
                raise storage.system_error(error) or error from None

    try:
        dcp.save(tensors, checkpoint_id=url, storage_writer=Writer(url) if os.path.isdir(url) else None, **options)
    except dcp.CheckpointException as error:  # It is no Exception, so the user's handlers would miss it.
        cause, _ = error.failures[min(error.failures)]
        raise cause from None


def _replace(checkpoint: Any, function: Callable[[str, Tensor], Tensor], kinds: tuple[type, ...] = (Tensor,)) -> Any:
    """Pass the tensors that are stored in shards through `function`. The choice and the names are the format."""

    def is_leaf(value: Any) -> bool:
        return not isinstance(value, dict) and type(value) is not list

    def spell(_: Any, key: Any) -> str:
        return f"/{key}" if isinstance(key, str) else f"[{key!r}]"

    def replace(leaf: Any) -> Any:
        name, _ = next(named)
        is_stored = type(leaf) in kinds and leaf.dim() > 0 and leaf.numel() > 0 and leaf.layout == torch.strided
        return function(name, leaf) if is_stored else leaf

    named = iter(trees.named_leaves(checkpoint, spell, is_leaf))
    return trees.walk(checkpoint, replace, is_leaf=is_leaf)


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(torch.distributed is disabled|set_up_planner|TypedStorage)")
        yield
