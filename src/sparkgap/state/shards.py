"""Tensors of which each rank holds a part, as torch's FSDP2 makes them, on their way to and from checkpoints."""

from typing import Any

from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.nn import Module
from torch.optim import Optimizer

from sparkgap.state import agreement, placement, sharded_checkpoint


def like(parameter: Tensor, whole: Any) -> Any:
    """This rank's part of a value that goes with a parameter. No other rank is asked, as each has the whole."""
    if not isinstance(parameter, DTensor) or type(whole) is DTensor or not isinstance(whole, Tensor) or not whole.dim():
        return whole
    placements = parameter.placements if whole.shape == parameter.shape else [Replicate()]
    return distribute_tensor(whole.detach(), parameter.device_mesh, placements, src_data_rank=None)


def take_whole_weights(module: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook by which `load_state_dict` takes an ordinary state dict."""
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        if prefix + name in state:
            state[prefix + name] = like(parameter, state[prefix + name])


def loadable(saved: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    return placement.with_states(saved, optimizer, spread_state)


def spread_state(state: dict[Any, Any], parameter: Tensor) -> None:
    state.update({name: like(parameter, value) for name, value in state.items()})


def whole(value: Any) -> Any:
    """All ranks must call this."""
    return value.full_tensor() if isinstance(value, DTensor) else value


def gathered(checkpoint: Any, is_wanted: bool) -> Any:
    """Bring the parts together on the host, one tensor at a time. All ranks call this, and one wants the result."""

    def gather(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        full = whole(tensor.detach())
        return full.cpu() if is_wanted else full.to("meta")

    return placement.map_tensors(checkpoint, gather)


def save(checkpoint: dict[str, Any], url: str, hosts: Any, gather: agreement.Gather) -> None:
    """Each rank writes its own parts. `hosts` is a process group for tensors on the host."""
    mesh = DeviceMesh.from_group(hosts, "cpu")

    def on_host(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor.detach().cpu()
        if not any(each.is_shard() for each in tensor.placements):
            return whole(tensor).cpu()
        local = tensor.to_local().detach().cpu()
        return DTensor.from_local(local, mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride())

    outline, tensors = sharded_checkpoint.divide(checkpoint, (Tensor, DTensor))
    outline = placement.host_copy(gathered(outline, True), lambda rest: [tensor.cpu() for tensor in rest])
    # Buffers differ between ranks, and the first one's are those of a whole checkpoint too.
    options = {"planner": DefaultSavePlanner(dedup_save_to_lowest_rank=True), "process_group": hosts}
    parts = {name: on_host(tensor) for name, tensor in tensors.items()}
    sharded_checkpoint.write(outline, parts, url, hosts.rank() == 0, gather, options)
