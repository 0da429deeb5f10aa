"""Tensors that are split over devices, and downloads, which must allow for them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch_xla
from torch import Tensor
from torch_xla import runtime
from torch_xla.distributed.spmd import ShardingType

from sparkgap.engines.torch_xla.private.graphs import is_buffer, wait_for_launches

_C = torch_xla._XLAC

sharding_names = _C._get_xla_sharding_specs
"""Strings that are equal for equal layouts."""
sharding_of = _C._get_xla_op_sharding
place = _C._xla_mark_sharding
"""Split a tensor, whose data may still be on the host."""
constrain = _C._xla_annotate_custom_sharding
"""Record that a value is to lie in a given layout."""
from_shards = _C._global_tensor_from_cpu_shards
_BYTES_AT_ONCE = 2**28
"""How much of a split model lies whole on each device while several hosts read it."""


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    local = [index for index, tensor in enumerate(tensors) if has_local_shards(tensor)] if runtime.is_spmd() else []
    if not local:
        return list(_C._xla_get_cpu_tensors(tensors))
    # At every read, torch_xla would compile a program for each split tensor, to put the whole of it on every device.
    split = [tensors[index] for index in local]
    wait_for_launches(split)
    read = _from_own_shards if runtime.process_count() == 1 else _from_all_hosts
    copies = dict(zip(local, read(split), strict=True))
    others = iter(_C._xla_get_cpu_tensors([tensor for index, tensor in enumerate(tensors) if index not in copies]))
    return [copies[index] if index in copies else next(others) for index in range(len(tensors))]


def _from_own_shards(split: Sequence[Tensor]) -> Iterator[Tensor]:
    return map(_assemble, split, _C._get_local_shards(split), _C._get_local_shard_replica_and_indices(split))


def _from_all_hosts(split: Sequence[Tensor]) -> Iterator[Tensor]:
    """Make them whole in ordinary graphs, whose programs torch_xla keeps. All hosts must call this."""
    everywhere = _C.OpSharding([], [], [], int(ShardingType.REPLICATED))
    ends = itertools.accumulate(tensor.nbytes for tensor in split)
    for _, group in itertools.groupby(split, lambda _: (next(ends) - 1) // _BYTES_AT_ONCE):
        # A reshape, since a clone of a buffer would keep its layout.
        wholes = [torch.view_copy(tensor.detach(), tensor.shape) for tensor in group]
        for whole in wholes:
            constrain(whole, everywhere)
        yield from _C._xla_get_cpu_tensors(wholes)


def _assemble(like: Tensor, shards: Sequence[tuple[Tensor, str]], places: Sequence[tuple[int, Any]]) -> Tensor:
    whole = torch.empty(like.shape, dtype=like.dtype, device="cpu")
    for (shard, _), (replica, slices) in zip(shards, places, strict=True):
        if replica == 0:
            whole[tuple(slices)] = shard[tuple(slice(part.stop - part.start) for part in slices)]
    return whole


def is_split(tensor: Tensor) -> bool:
    return not tensor.is_cpu and _C._get_xla_sharding_spec(tensor).startswith("{devices")


def has_local_shards(tensor: Tensor) -> bool:
    """Whether the tensor is split and computed, so that this host's devices hold shards of it."""
    return is_buffer(tensor) and is_split(tensor)


def upload_sharding(tensor: Tensor, mesh: Any, partition: tuple[Any, ...]) -> Any:
    """For `upload`. The public `ShardingSpec` is wrong where the mesh has more axes than the tensor has dimensions."""
    return _C.XlaShardingSpec(tensor, *mesh._get_op_sharding_args(partition), False)
