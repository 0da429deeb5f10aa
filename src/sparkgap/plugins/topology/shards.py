"""One device in each of several processes, each of which holds a part of the model."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from torch.nn import Module
from torch.optim import Optimizer
from typing_extensions import override

from sparkgap.cluster import ranks, units
from sparkgap.engines.base import Engine

from ..namespace import LightningModule, MisconfigurationException, rank_zero_warn
from .processes import Processes

_T = TypeVar("_T")
_POLICIES = ("auto_wrap_policy", "activation_checkpointing_policy")


class Shards(Processes):
    """The modules that it imports as it goes load torch's FSDP2, and with that its compiler."""

    aliases: ClassVar[dict[str, dict[str, Any]]] = {}
    can_replay, keeps_model = False, True

    @override
    def configure(self, **arguments: Any) -> dict[str, Any]:  # type: ignore[override]
        strategy = self._strategy
        for name in _POLICIES:
            units.check(name, getattr(strategy, name))
        if self.backend.is_lazy():
            raise MisconfigurationException(
                f"{type(strategy).__name__} needs Gaudi's eager mode, and this process is in lazy mode. "
                "Set PT_HPU_LAZY_MODE=0 before Python starts."
            )
        cause = f"{type(strategy).__name__} cannot replay steps, since FSDP2 gathers weights from hooks in Python"
        if strategy.replay == "require":
            raise MisconfigurationException(f"replay='require', but {cause}. Leave it out, or use the DDP strategy.")
        if strategy.replay:
            rank_zero_warn(f"replay=True has no effect: {cause}. compile=True compiles the code between those hooks.")
            strategy.replay = False
        return super().configure(**arguments)

    @override
    def place(self, module: Module, engine: Engine) -> None:
        from sparkgap.state.sharded_model import ShardedModel, check

        if ShardedModel.of(module):
            return
        check(module)
        wrapping, recomputing = (getattr(self._strategy, name) for name in _POLICIES)
        chosen = units.chosen(module, wrapping)
        if isinstance(module, LightningModule):
            _check_hyperparameters(module, chosen)
        ShardedModel(module, chosen, engine)
        for name, found in zip(_POLICIES, (chosen, units.recompute(module, recomputing)), strict=True):
            if getattr(self._strategy, name) is not None and not found:
                rank_zero_warn(
                    f"{name}={getattr(self._strategy, name)!r} fits no submodule of {type(module).__name__}."
                )

    @override
    def step(self, module: Module, step: Callable[[], _T]) -> _T:
        from sparkgap.state.sharded_model import ShardedModel

        if isinstance(module, LightningModule) and module.trainer.training and not module.automatic_optimization:
            raise MisconfigurationException(
                f"{type(self._strategy).__name__} cannot train with automatic_optimization=False: within a step, the "
                "optimizer would not see the gathered weights. Use the DDP strategy, or a Fabric loop."
            )
        sharded = ShardedModel.of(module)
        return sharded.call(step) if sharded else step()

    @override
    def adopt(self, optimizer: Optimizer, engine: Engine) -> None:
        from sparkgap.state import sharded_model

        sharded_model.follow(optimizer)

    @override
    def check_gradients(self) -> None:
        from sparkgap.state.sharded_model import ShardedModel

        ShardedModel.check_gradients(self._timeout)

    @override
    def check_batches(self, counts: Any) -> None:
        everyones = self.gather(counts)
        if any(each != counts for each in everyones):
            raise RuntimeError(
                f"The ranks have {everyones} batches, and under FSDP each needs all others for every batch. Give them "
                "equal numbers with a DistributedSampler of your own, or predict on one device from a checkpoint."
            )

    @override
    def loadable(self, saved: Any, optimizer: Any, engine: Engine) -> Any:
        from sparkgap.state import shards

        return shards.loadable(saved, optimizer)

    @override
    def whole(self, tensor: Any) -> Any:
        from sparkgap.state import shards

        return shards.whole(tensor)

    @override
    def gathered(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        from sparkgap.state import shards

        return shards.gathered(checkpoint, self._strategy.is_global_zero)

    @override
    def save_shards(self, checkpoint: dict[str, Any], path: str, engine: Any) -> None:
        from sparkgap.state import shards

        shards.save(checkpoint, path, ranks.host_group(self._timeout), self.gather)


def _check_hyperparameters(module: LightningModule, chosen: list[Module]) -> None:
    for name, value in module.hparams.items() if isinstance(module.hparams, dict) else ():
        if isinstance(value, Module) and not set(value.modules()).isdisjoint(chosen):
            raise ValueError(
                f"The hyperparameter {name!r} is a module that is about to be sharded, and could not be saved then. "
                f"Write self.save_hyperparameters(ignore=[{name!r}])."
            )
