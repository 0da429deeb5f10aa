"""What a strategy asks of its topology. The answers here are those for one device in one process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from sparkgap.cluster.hosts import Hosts
from sparkgap.cluster.ranks import Averaging
from sparkgap.cluster.spec import Spec
from sparkgap.engines.base import Engine
from sparkgap.state import placement, sharded_checkpoint

_T = TypeVar("_T")


class Topology(ABC):
    aliases: ClassVar[dict[str, dict[str, Any]]] = {}
    """Further values of `strategy=`, each with the arguments that it implies."""
    drives_several: ClassVar[bool] = False
    can_replay: ClassVar[bool] = True
    keeps_model: ClassVar[bool] = False
    """Whether the model stays on the devices after a run."""
    averaging: Averaging | None = None
    """Set where each rank replays its own steps."""
    hosts: Hosts | None = None
    """Set where Lightning's ranks are hosts, which share one runtime and have no process group."""
    position = 0
    """The index of the device that tensors go to."""

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy

    @property
    def root_device(self) -> torch.device:
        return self.backend.device_at(self.position)

    @property
    def backend(self) -> Any:
        return self._strategy.accelerator_class.backend

    @abstractmethod
    def configure(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Check the strategy's own arguments, and return those for Lightning's base class."""

    @abstractmethod
    def choose(self, devices: Any) -> Any:
        """Take the devices that `devices=` names, and return those that Lightning is to see as parallel."""

    @abstractmethod
    def start(self) -> Engine:
        """Claim the devices."""

    def place(self, module: Module, engine: Engine) -> None:
        placement.to_device(module, engine)

    def adopt(self, optimizer: Optimizer, engine: Engine) -> None:
        """Take an optimizer that may have been built, or given state, before the model was placed."""
        for parameter, state in optimizer.state.items():
            placement.state_to_device(state, parameter, engine)

    def step(self, module: Module, step: Callable[[], _T]) -> _T:
        """Run one of the module's steps."""
        return step()

    def check_gradients(self) -> None:  # noqa: B027
        """Raise an error if those that an optimizer is about to use are not the global batch's."""

    def check_batches(self, counts: Any) -> None:  # noqa: B027
        """Raise an error if this rank cannot go through that many batches alone."""

    def whole(self, tensor: Any) -> Any:
        """The value of a tensor of which each rank may hold a part."""
        return tensor

    def gathered(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """The same for all tensors of a checkpoint, which only the first rank needs."""
        return checkpoint

    def save_shards(self, checkpoint: dict[str, Any], path: str, engine: Any) -> None:
        sharded_checkpoint.save(checkpoint, path, engine, self.hosts or Hosts())

    def loadable(self, saved: Any, optimizer: Any, engine: Engine) -> Any:
        """Prepare an optimizer's saved state for `load_state_dict`."""
        return saved

    def specs_of_batch(self, tensors: Sequence[Tensor]) -> Sequence[Spec]:
        return ()

    def spread(self, batch: Any, engine: Any) -> Any:
        """Split a batch that Lightning or the user's hook has moved."""
        return batch

    def gather(self, value: _T) -> list[_T]:
        """The value of each rank."""
        return [value]

    def vote(self, decision: bool, needs_all: bool) -> bool:
        return (all if needs_all else any)(self.gather(bool(decision)))

    def reduce(self, stock: Callable[..., Any], tensor: Any, group: Any, operation: Any) -> Any:
        """`stock` is Lightning's own way."""
        return tensor
