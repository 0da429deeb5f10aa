import os
from functools import partial

import torch.distributed as dist
from stand_in.collectives import RelayGroup


def initialize_distributed_hpu(world_size=None, rank=None, local_rank=None):
    if None not in (world_size, rank, local_rank):
        os.environ.update(WORLD_SIZE=str(world_size), RANK=str(rank), LOCAL_RANK=str(local_rank))
    elif not {"WORLD_SIZE", "RANK", "LOCAL_RANK"} <= os.environ.keys():
        os.environ.setdefault("MASTER_ADDR", "localhost")
        os.environ.setdefault("MASTER_PORT", "12345")
    if "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        modules = os.environ.get("HABANA_VISIBLE_MODULES", "0,1,2,3,4,5,6,7").split(",")
        os.environ.setdefault("HLS_MODULE_ID", modules[int(os.environ["LOCAL_RANK"])])


initialize_distributed_hpu()
_REDUCTIONS = (dist.ReduceOp.SUM, dist.ReduceOp.MIN, dist.ReduceOp.MAX, dist.ReduceOp.PRODUCT)
dist.Backend.register_backend("hccl", partial(RelayGroup, "hccl", "hpu", _REDUCTIONS), devices=["hpu"])
