import torch
import torch._dynamo
from stand_in import events

from habana_frameworks.torch import hpu
from habana_frameworks.torch.utils.internal import is_lazy

torch._register_device_module("hpu", hpu)
if not is_lazy():
    torch._dynamo.register_backend(hpu._card.compiler, "hpu_backend")

_manual_seed, _init_process_group = torch.manual_seed, torch.distributed.init_process_group


def mark_step(device_str="", sync=False):
    if is_lazy():
        events.append("mark_step")


def _seed_both(seed):
    hpu.manual_seed_all(seed)
    return _manual_seed(seed)


def _init_without_device_id(backend=None, init_method=None, timeout=None, world_size=-1, rank=-1, store=None):
    return _init_process_group(backend, init_method, timeout, world_size, rank, store)


torch.manual_seed, torch.distributed.init_process_group = _seed_both, _init_without_device_id
