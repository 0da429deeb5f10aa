"""What Dynamo reads in place of library functions that it cannot follow. Each gives the result of its original.

A stand-in that returns NotImplemented has done nothing, and the original is read after all.
"""

import os
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LRScheduler

_PROFILER = os.path.join("profilers", "pytorch.py")
_PROFILERS_HOOKS = ("_start_recording_forward", "_stop_recording_forward")


def for_code(code: CodeType) -> Callable[..., Any] | None:
    """A stand-in takes its caller's `self`, and then the arguments of the call."""
    if code is nn.modules.transformer._detect_is_causal_mask.__code__:
        return _is_causal
    if code is nn.BatchNorm1d.forward.__code__:
        return _cumulative_batch_norm
    if code is nn.Module.to.__code__:
        return _staying
    if code is LRScheduler.get_last_lr.__code__:
        return _last_rates
    if code.co_name in _PROFILERS_HOOKS and code.co_filename.endswith(_PROFILER):
        return _no_label
    return None


def _is_causal(stack: Any, mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> Any:
    """torch reads the mask to give its layers a hint. Its own layers apply the mask without one; another may not."""
    if mask is None or is_causal is not None or not isinstance(stack, (nn.TransformerEncoder, nn.TransformerDecoder)):
        return NotImplemented
    stock = nn.TransformerEncoderLayer if isinstance(stack, nn.TransformerEncoder) else nn.TransformerDecoderLayer
    for layer in stack.layers:
        kind = type(layer)
        if not isinstance(layer, stock) or kind.forward is not stock.forward or kind._sa_block is not stock._sa_block:
            return NotImplemented
        if type(layer.self_attn).forward is not nn.MultiheadAttention.forward:
            return NotImplemented
    return False


def _cumulative_batch_norm(caller: Any, norm: Any, input: Tensor) -> Any:
    """With `momentum=None`, torch reads the count of batches, because its kernel takes the weight as a number."""
    if norm.momentum is not None or not norm.training or not norm.track_running_stats:
        return NotImplemented
    if norm.num_batches_tracked is None or norm.running_mean is None or norm.running_var is None or not input.numel():
        return NotImplemented
    norm._check_input_dim(input)
    mean, variance = torch.zeros_like(norm.running_mean), torch.zeros_like(norm.running_var)
    result = F.batch_norm(input, mean, variance, norm.weight, norm.bias, True, 1.0, norm.eps)
    weight = 1 / norm.num_batches_tracked.add_(1).to(torch.promote_types(mean.dtype, torch.float32))
    norm.running_mean.copy_(weight * mean + (1 - weight) * norm.running_mean.to(weight.dtype))
    norm.running_var.copy_(weight * variance + (1 - weight) * norm.running_var.to(weight.dtype))
    return result


def _staying(caller: Any, module: nn.Module, *args: Any, **options: Any) -> Any:
    """For a module that is on the device already. Older versions of Dynamo cannot read `Module.to`."""
    if options or len(args) != 1 or not isinstance(args[0], torch.device):
        return NotImplemented
    for each in module.modules():
        if type(each)._apply is not nn.Module._apply:  # A metric, for one, has more to move.
            return NotImplemented
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.device != args[0]:
            return NotImplemented
    return module


def _last_rates(caller: Any, scheduler: Any) -> Any:
    """Dynamo reads no function of `torch.optim`."""
    return scheduler._last_lr


def number_in(tensor: Tensor) -> Tensor:
    """What `.item()` gives, as a tensor."""
    return tensor.detach().reshape(()).to(tensor.dtype if tensor.is_floating_point() else torch.int64, copy=True)


def _no_label(*_: Any, **__: Any) -> None:
    """Lightning's profiler labels each module's call. One program has no such calls to time."""
