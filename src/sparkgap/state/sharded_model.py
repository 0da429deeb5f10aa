"""A model whose parameters torch's FSDP2 has spread over the ranks."""

import weakref
import zlib
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar

from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from sparkgap.cluster import ranks
from sparkgap.core import torch_private, trees
from sparkgap.engines.base import Engine
from sparkgap.state import placement, shards

_successors: Any = WeakIdKeyDictionary()
"""The sharded parameter that has taken the place of each whole one."""


class _Root(Module):
    """The outermost unit. The model cannot be that itself, since its step may call it, which would end the unit."""

    def __init__(self, model: Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class ShardedModel:
    """It lasts as long as its model, which stays sharded from one run to the next."""

    _known: ClassVar["weakref.WeakKeyDictionary[Module, weakref.ref[ShardedModel]]"] = weakref.WeakKeyDictionary()

    def __init__(self, model: Module, units: list[Module], engine: Engine) -> None:
        """The model goes to the device unit by unit, with the first rank's weights."""
        self._root, self._is_gathered = _Root(model), False
        self._reached: list[int] = []
        mesh = DeviceMesh.from_group(distributed.group.WORLD, engine.device.type)  # type: ignore[arg-type]
        for unit in (*units, self._root):
            if not isinstance(unit, FSDPModule):  # The user may have sharded it already.
                _shard(unit, model if unit is self._root else unit, mesh, engine)
        for module in self._root.modules():
            if isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(True)  # hccl has no mean.
            module.register_load_state_dict_pre_hook(shards.take_whole_weights)
        for position, parameter in enumerate(model.parameters()):
            _after_each_gradient(parameter, partial(_note, self._reached, position))
        torch_private.read_sharded_scalars_whole()
        torch_private.ignore_in_ddp(model, [name for name, _ in model.named_parameters()])
        torch_private.route_calls(model, self.call)
        self._known[model] = weakref.ref(self)

    @classmethod
    def of(cls, model: Module) -> "ShardedModel | None":
        return cls._known[model]() if model in cls._known else None

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run code that uses the model, with the parameters outside all units gathered. All ranks must do so."""
        if self._is_gathered or torch_private.is_in_backward():
            return function(*args, **kwargs)
        self._is_gathered = True
        try:
            return self._root(partial(function, *args, **kwargs))
        finally:
            self._is_gathered = False

    @classmethod
    def check_gradients(cls, timeout: timedelta | None) -> None:
        """FSDP2 adds up the gradients that each rank has by their position, even those of different parameters."""
        reached = [model._reached for reference in cls._known.values() if (model := reference()) and model._reached]
        digest = zlib.crc32(repr(reached).encode())
        for positions in reached:
            positions.clear()
        if ranks.highest([digest, -digest], timeout) != [digest, -digest]:
            raise RuntimeError(
                "The ranks have used different parameters in this step, so FSDP has mixed up their gradients. Use the "
                "same parameters on each rank, or the DDP strategy with find_unused_parameters=True."
            )


def follow(optimizer: Optimizer) -> None:
    """Give an optimizer that was built before the model was sharded the parameters that the model has now."""
    for group in optimizer.param_groups:
        for position, old in enumerate(group["params"]):
            new = group["params"][position] = _successors.get(old, old)
            if new is not old and old in optimizer.state:
                optimizer.state[new] = optimizer.state.pop(old)
                shards.spread_state(optimizer.state[new], new)


def _shard(unit: Module, moved: Module, mesh: DeviceMesh, engine: Engine) -> None:
    placement.to_device(moved, engine)
    whole = {name: p for name, p in unit.named_parameters() if not isinstance(p, DTensor)}
    ranks.share([*whole.values(), *unit.buffers()])
    unit.register_forward_hook(_without_views)
    fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    for name, old in whole.items():
        _successors[old] = unit.get_parameter(name)
        old.data = old.new_empty(0)  # An optimizer may still hold it.


def _without_views(module: Module, args: Any, output: Any) -> Any:
    """A change in place to a view would drop the hook by which FSDP2 gathers the unit for the backward pass."""
    views = {id(t) for t in trees.tensors_in(output) if t.requires_grad and torch_private.is_view(t)}
    return trees.map_tensors(output, lambda t: t.clone() if id(t) in views else t) if views else None


def _after_each_gradient(parameter: Tensor, hook: Callable[[Tensor], None]) -> None:
    """A frozen parameter gets the hook too, for when it thaws."""
    if parameter.is_floating_point():
        requires_grad = parameter.requires_grad
        parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
        parameter.requires_grad_(requires_grad)


def _note(reached: list[int], position: int, _: Tensor) -> None:
    reached.append(position)


def check(model: Module) -> None:
    for name, parameter in model.named_parameters():
        if is_lazy(parameter):
            raise ValueError(f"{name} cannot be sharded, as it has no shape yet. Call the model once before the run.")
        if parameter.is_meta:
            raise ValueError(
                f"{name} cannot be sharded, as it is on the meta device and has no values. Build the model on the "
                "CPU: only one unit at a time is whole on the device."
            )
        if not parameter.dim():
            raise ValueError(f"{name} cannot be sharded, as it has no dimensions. Give it the shape (1,).")
