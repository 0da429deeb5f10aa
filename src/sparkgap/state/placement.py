"""Move a module between host and device, keeping its parameters the same objects."""

import copy
import warnings
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from sparkgap.core import torch_modules, torch_private, trees
from sparkgap.engines.base import DeviceLost, Engine

_Transfer = Callable[[Sequence[Tensor]], list[Tensor]]
_CHUNK_BYTES = 2**25


def to_device(
    module: Module, target: Engine, upload: _Transfer | None = None, sources: Container[str] = ("cpu",)
) -> None:
    _warn_of_overlaps(module)
    _move(module, sources, partial(_upload_once, upload=upload or target.upload))
    module.to(target.device)


def state_to_device(state: dict[Any, Any], parameter: Tensor, target: Engine) -> None:
    """Move an optimizer's state for one parameter, but for the step count, which optimizers keep on the host."""
    for name, value in state.items() if parameter.device == target.device else ():
        if isinstance(value, Tensor) and value.is_cpu and name != "step":
            (state[name],) = target.upload([value], [parameter] if value.shape == parameter.shape else [])


def saved_state_to_device(saved: dict[str, Any], optimizer: Optimizer, target: Engine) -> dict[str, Any]:
    """Prepare a state dict for loading, which would otherwise put the whole of it on every device."""
    return with_states(saved, optimizer, partial(state_to_device, target=target))


def with_states(saved: Any, optimizer: Optimizer, change: Callable[[dict[Any, Any], Tensor], None]) -> Any:
    """An optimizer's state dict, in which `change` has been given a copy of each parameter's state."""
    numbers = [number for group in saved.get("param_groups", ()) for number in group["params"]]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if len(numbers) != len(parameters) or not isinstance(saved.get("state"), dict):
        return saved
    states = dict(saved["state"])
    for number, parameter in zip(numbers, parameters, strict=True):
        if isinstance(states.get(number), dict):
            states[number] = dict(states[number])
            change(states[number], parameter)
    return {**saved, "state": states}


def to_host(module: Module, optimizers: Iterable[Optimizer], target: Engine) -> None:
    optimizers = list(optimizers)
    try:
        _to_host(module, optimizers, target)
    except DeviceLost as error:
        warnings.warn(f"The model cannot be moved back to the CPU. {error}", stacklevel=1)
    except (IndexError, ValueError):  # The device reports bad data of the last step once, and the move can go on.
        _to_host(module, optimizers, target)
        raise


def _to_host(module: Module, optimizers: Iterable[Optimizer], target: Engine) -> None:
    target.flush()
    _move(module, [target.device.type], partial(_download_once, download=target.download))
    module.cpu()
    for optimizer in optimizers:
        for chunk in _chunks(list(optimizer.state)):
            optimizer.state.update(host_copy({key: optimizer.state[key] for key in chunk}, target.download))


def host_copy(data: Any, download: _Transfer, only: Callable[[Tensor], bool] = lambda _: True) -> Any:
    """Return nested collections with their device tensors replaced by CPU copies. Small ones travel together."""
    copies = _download_once([t for t in _tensors_of(data) if not (t.is_cpu or t.is_meta) and only(t)], download)
    return map_tensors(data, lambda tensor: copies.get(id(tensor), tensor))


def device_copy(data: Any, device: str | torch.device) -> Any:
    """Return nested collections with their CPU tensors replaced by copies on the device."""
    found = [tensor for tensor in _tensors_of(data) if tensor.is_cpu]
    copies = _upload_once(found, lambda tensors: [tensor.detach().to(device) for tensor in tensors])
    for tensor in found:
        moved = copies[id(tensor)].requires_grad_(tensor.requires_grad)
        copies[id(tensor)] = Parameter(moved, tensor.requires_grad) if isinstance(tensor, Parameter) else moved
    return map_tensors(data, lambda tensor: copies.get(id(tensor), tensor))


def map_tensors(data: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Rebuild a checkpoint around other tensors. `save_hyperparameters` stores a module that was an argument."""

    def replace(leaf: Any) -> Any:
        if not isinstance(leaf, Module):
            return function(leaf) if isinstance(leaf, Tensor) else leaf
        pairs = [(tensor, function(tensor)) for tensor in (*leaf.parameters(), *leaf.buffers())]
        memo = {
            id(old): Parameter(new, old.requires_grad) if isinstance(old, Parameter) else new
            for old, new in pairs
            if new is not old
        }
        return copy.deepcopy(leaf, memo) if memo else leaf

    return trees.walk(data, replace, is_leaf=lambda value: isinstance(value, Module))


def _tensors_of(data: Any) -> list[Tensor]:
    """Each of them once."""
    found: dict[int, Tensor] = {}
    map_tensors(data, lambda tensor: found.setdefault(id(tensor), tensor))
    return list(found.values())


@torch.no_grad()
def _move(module: Module, sources: Container[str], transfer: Callable[[Sequence[Tensor]], dict[int, Tensor]]) -> None:
    """`Module.to` would make new parameters, which unties weights and orphans hooks and optimizers."""
    parameters = [p for p in module.parameters() if not is_lazy(p) and p.device.type in sources]
    buffers = [b for b in module.buffers() if not is_lazy(b) and b.device.type in sources]
    names = [
        (owner, name)
        for owner in module.modules()
        for name, _ in owner.named_buffers(recurse=False, remove_duplicate=False)
    ]
    for chunk in _chunks([*parameters, *buffers]):
        grads = {id(tensor): tensor.grad for tensor in chunk if isinstance(tensor, Parameter)}
        moved = transfer([*chunk, *(grad for grad in grads.values() if grad is not None)])
        for owner, name in names:
            if id(getattr(owner, name)) in moved:
                setattr(owner, name, moved[id(getattr(owner, name))])
        for tensor in chunk:
            if id(tensor) in grads:
                grad = grads[id(tensor)]
                torch_modules.relocate(tensor, moved[id(tensor)], None if grad is None else moved[id(grad)])
        moved = grads = grad = None  # type: ignore[assignment]  # These hold the old data.


def _chunks(tensors: Sequence[Any]) -> list[list[Any]]:
    """Split a move so that the model is never in both places whole. Tensors of one memory stay together."""
    groups: dict[int, list[Any]] = {}
    for tensor in tensors:
        groups.setdefault(torch_private.storage_id(tensor) if isinstance(tensor, Tensor) else 0, []).append(tensor)
    chunks: list[list[Any]] = []
    size = _CHUNK_BYTES
    for group in groups.values():
        if size >= _CHUNK_BYTES:
            chunks.append([])
            size = 0
        chunks[-1] += group
        size += getattr(group[0], "nbytes", 0)
    return chunks


def _upload_once(tensors: Sequence[Tensor], upload: _Transfer) -> dict[int, Tensor]:
    """Map the `id` of each host tensor to its copy. Tensors that are the same memory stay so."""
    groups: dict[tuple[object, ...], list[Tensor]] = {}
    for tensor in tensors:
        has_data = tensor.layout == torch.strided and tensor.data_ptr()
        memory = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) if has_data else (id(tensor),)
        groups.setdefault(memory, []).append(tensor)
    copies = upload([group[0] for group in groups.values()]) if groups else []
    return {
        id(tensor): uploaded.data if position else uploaded
        for group, uploaded in zip(groups.values(), copies, strict=True)
        for position, tensor in enumerate(group)
    }


def _download_once(tensors: Sequence[Tensor], download: _Transfer) -> dict[int, Tensor]:
    """Map the `id` of each device tensor to its copy. Tensors that are the same memory stay so."""
    distinct = {id(tensor): tensor for tensor in tensors}
    copies: dict[int, Tensor] = {}
    # A transfer holds all of its tensors twice on the host. An empty one still brings the errors of earlier work.
    for chunk in _chunks(list(distinct.values())) or [[]]:
        copies.update(zip(map(id, chunk), download(chunk), strict=True))
    first: dict[int, Tensor] = {}
    for key, tensor in distinct.items():
        # A lazy view has no offset or strides, so only one that covers its storage can be compared, and by value.
        if tensor.nbytes == tensor.untyped_storage().nbytes():
            twin = first.setdefault(torch_private.storage_id(tensor), copies[key])
            if twin is not copies[key] and torch.equal(twin, copies[key]):
                copies[key] = twin.data
    return copies


def _warn_of_overlaps(module: Module) -> None:
    """A copy cannot keep the tie between parameters that see one memory in different layouts."""
    spans = sorted(
        (p.data_ptr(), p.data_ptr() + p.nbytes, tuple(p.shape), p.stride(), name)
        for name, p in module.named_parameters()
        if not is_lazy(p) and p.is_cpu and (p.is_contiguous() or p.nbytes == p.untyped_storage().nbytes())
    )
    for one, other in pairwise(spans):
        if other[0] < one[1] and one[:4] != other[:4]:
            warnings.warn(
                f"{one[4]} and {other[4]} share memory on the CPU in different layouts, and will be separate on the "
                "device, so they drift apart. Keep one parameter, and transpose or slice it in forward().",
                stacklevel=1,
            )
