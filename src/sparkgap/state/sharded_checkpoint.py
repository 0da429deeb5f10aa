"""A checkpoint as a directory of torch.distributed.checkpoint, to which each host writes its own shards."""

import copy
import io
import posixpath
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from fsspec.core import url_to_fs
from torch import Tensor

from sparkgap.cluster.hosts import Hosts
from sparkgap.engines.base import MeshRuntime
from sparkgap.state import placement, storage

VERSION = 1
_OUTLINE = "meta.pt"
"""The checkpoint with a meta tensor for each one that is stored in shards. It is written last."""


def save(checkpoint: dict[str, Any], url: str, runtime: MeshRuntime | None, hosts: Hosts) -> None:
    from torch.distributed import checkpoint as dcp

    tensors: dict[str, Tensor] = {}
    if runtime:
        runtime.cut()
        checkpoint = placement.host_copy(checkpoint, runtime.download, only=runtime.is_whole)

    def set_aside(name: str, tensor: Tensor) -> Tensor:
        tensors[name] = tensor
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    outline = _replace(checkpoint, set_aside)
    if runtime:
        outline = placement.host_copy(outline, runtime.download)
    with storage.replacing_directory(url, is_writer=hosts.index == 0, wait=lambda: hosts.gather(None)) as partial:
        with hosts.as_default_group(), _quietly():
            dcp.save(tensors, checkpoint_id=partial, planner=runtime.save_planner() if runtime else None)
        if hosts.index == 0:
            entry = {"version": VERSION, "checkpoint": outline}
            storage.write_atomically(posixpath.join(partial, _OUTLINE), lambda file: torch.save(entry, file))


def is_directory(url: str) -> bool:
    if url.startswith(("http://", "https://")):
        return False
    fs, path = url_to_fs(storage.whole_directory(url, _OUTLINE))
    return bool(fs.isdir(path))


def load(url: str, weights_only: bool | None) -> dict[str, Any]:
    """Read the whole checkpoint to the host, from where it goes to any mesh."""
    from torch.distributed import checkpoint as dcp

    url = storage.whole_directory(url, _OUTLINE)
    fs, path = url_to_fs(url)
    tensors: dict[str, Tensor] = {}
    try:
        entry = torch.load(io.BytesIO(fs.cat_file(posixpath.join(path, _OUTLINE))), weights_only=weights_only)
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


def _replace(value: Any, function: Any, name: str = "") -> Any:
    """Pass the tensors in nested dictionaries and lists through `function`, with a name for each."""
    if type(value) is Tensor and value.dim() > 0 and value.numel() > 0 and value.layout == torch.strided:
        return function(name, value)
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = _replace(item, function, f"{name}/{key}" if isinstance(key, str) else f"{name}[{key!r}]")
        return result
    if type(value) is list:
        return [_replace(item, function, f"{name}[{index}]") for index, item in enumerate(value)]
    return value


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(torch.distributed is disabled|set_up_planner|TypedStorage)")
        yield
