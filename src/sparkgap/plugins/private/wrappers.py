"""What Fabric wraps around modules, optimizers and their state, and the Trainer around checkpoint plug-ins."""

from importlib import import_module
from typing import Any

from torch.optim import Optimizer

from ..namespace import fabric, pytorch

FabricModule = fabric.wrappers._FabricModule
WrappingCheckpointIO = import_module(f"{pytorch.__name__}.plugins.io.wrapper")._WrappingCheckpointIO


def forward_without_hooks(_: str, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The forward pass of a module that Fabric has wrapped, in a form that Dynamo can trace."""
    return wrapper._strategy.precision.run_forward(wrapper._forward_module, args, kwargs)


def unwrapped_optimizer(optimizer: Any) -> Optimizer | None:
    """The optimizer within Fabric's wrapper, or None if a callback is told of its steps."""
    if not isinstance(optimizer, fabric.wrappers._FabricOptimizer):
        return optimizer
    is_watched = any(hasattr(callback, "on_after_optimizer_step") for callback in optimizer._callbacks)
    return None if is_watched else optimizer.optimizer


def fabric_checkpoint(strategy: Any, state: dict[str, Any], filters: Any) -> dict[str, Any]:
    """Replace modules, optimizers and the like with their state dicts."""
    return strategy._convert_stateful_objects_in_state(state, filter=filters or {})
