"""What importing torch_xla changes in torch, for all code in the process, and how that is undone."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch_xla import _patched_functions
from torch_xla.distributed import xla_backend

_GRU: Any = _patched_functions.ScanGRU
_CLIP: Any = _patched_functions.clip_grad_norm_


def undo() -> None:
    """Give torch its own names back. Code that took torch_xla's in the meantime gets torch's behaviour too."""
    if vars(nn)["GRU"] is _GRU:  # It takes no PackedSequence.
        vars(nn)["GRU"] = _GRU._orig
        del _GRU.__init__, _GRU.forward
        _GRU.__new__ = staticmethod(lambda cls, *_, **__: object.__new__(cls))
    if vars(nn.utils)["clip_grad_norm_"] is _CLIP:  # It leaves gradients as they are if their norm is NaN.
        nn.utils.clip_grad_norm_ = _CLIP._orig
        _CLIP.__code__, _CLIP.__defaults__ = _clip.__code__, None
    if dist.new_group is xla_backend.new_xla_process_group:  # It lacks three of torch's arguments.
        dist.new_group = _new_group


def _clip(*args: Any, **kwargs: Any) -> Any:
    return torch.nn.utils.clip_grad_norm_(*args, **kwargs)


@functools.wraps(xla_backend._orig_new_group_fn)
def _new_group(*args: Any, **kwargs: Any) -> Any:
    """Groups of the backend "xla" need torch_xla's function, or their collectives would span all processes."""
    is_xla = isinstance(dist.group.WORLD, xla_backend.ProcessGroupXla)
    return (xla_backend.new_xla_process_group if is_xla else xla_backend._orig_new_group_fn)(*args, **kwargs)
