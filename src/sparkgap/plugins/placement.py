"""Move a module between host and device, keeping its parameters the same objects."""

from collections.abc import Callable, Iterable, Sequence

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from sparkgap import torch_private
from sparkgap.backends.base import Runtime

_Transfer = Callable[[Sequence[Tensor]], list[Tensor]]


def to_device(module: Module, runtime: Runtime) -> None:
    _move(module, "cpu", runtime.upload)
    module.to(runtime.device)


def to_host(module: Module, optimizers: Iterable[Optimizer], runtime: Runtime) -> None:
    runtime.cut()
    _move(module, runtime.device.type, runtime.download)
    module.cpu()
    for optimizer in optimizers:
        for parameter, state in optimizer.state.items():
            optimizer.state[parameter] = apply_to_collection(state, Tensor, Tensor.cpu, allow_frozen=True)


@torch.no_grad()
def _move(module: Module, source: str, transfer: _Transfer) -> None:
    """`Module.to` would make new parameters, which unties weights and orphans hooks and optimizers."""
    parameters = [p for p in module.parameters() if not is_lazy(p) and p.device.type == source]
    buffers = [b for b in module.buffers() if not is_lazy(b) and b.device.type == source]
    grads = [parameter.grad for parameter in parameters]
    moved = _transfer_once([*parameters, *buffers, *(grad for grad in grads if grad is not None)], transfer)
    for owner in module.modules():
        for name, buffer in list(owner.named_buffers(recurse=False, remove_duplicate=False)):
            if id(buffer) in moved:
                setattr(owner, name, moved[id(buffer)])
    for parameter, grad in zip(parameters, grads, strict=True):
        torch_private.swap_contents(parameter, moved[id(parameter)].requires_grad_(parameter.requires_grad))
        parameter.grad = None if grad is None else moved[id(grad)]


def _transfer_once(tensors: Sequence[Tensor], transfer: _Transfer) -> dict[int, Tensor]:
    """Map the `id` of each tensor to its copy. Tensors that are the same memory stay so."""
    groups: dict[tuple[object, ...], list[Tensor]] = {}
    for tensor in tensors:
        memory = (
            torch_private.storage_id(tensor),
            tensor.storage_offset(),
            tensor.shape,
            tensor.stride(),
            tensor.dtype,
        )
        groups.setdefault(memory, []).append(tensor)
    copies = transfer([group[0] for group in groups.values()]) if groups else []
    return {
        id(tensor): copy.data if position else copy
        for group, copy in zip(groups.values(), copies, strict=True)
        for position, tensor in enumerate(group)
    }
