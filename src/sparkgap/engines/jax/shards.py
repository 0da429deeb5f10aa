"""Have torch.distributed.checkpoint write the shards that this host's devices hold."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.checkpoint import ChunkStorageMetadata, DefaultSavePlanner, SavePlan, WriteItem
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from sparkgap.engines.jax import arrays, launches, tensors


class ShardPlanner(DefaultSavePlanner):
    def create_local_plan(self) -> SavePlan:
        self._shards: dict[MetadataIndex, Any] = {}
        plan = super().create_local_plan()
        items = [part for item in plan.items for part in self._parts(item, self.state_dict[item.index.fqn])]
        self.plan = dataclasses.replace(plan, items=items)
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> Any:
        if write_item.type != WriteItemType.SHARD:
            return super().resolve_data(write_item)
        array = np.asarray(self._shards[write_item.index].data.block_until_ready())
        return arrays.to_tensor(array, arrays.torch_dtype(array.dtype))

    def _parts(self, item: WriteItem, tensor: Tensor) -> list[WriteItem]:
        if tensor.is_cpu:
            return [item]
        whole = tensor if tensors.is_whole_storage(tensor) else tensor.clone(memory_format=torch.contiguous_format)
        launches.flush()
        parts = []
        for shard in tensors.value_of(whole).array.addressable_shards:
            if shard.replica_id == 0:
                start = torch.Size(each.start or 0 for each in shard.index)
                chunk = ChunkStorageMetadata(start, torch.Size(shard.data.shape))
                data = TensorWriteData(chunk, TensorProperties(tensor.dtype), tensor.shape)
                parts.append(WriteItem(MetadataIndex(item.index.fqn, start), WriteItemType.SHARD, tensor_data=data))
                self._shards[parts[-1].index] = shard
        return parts
