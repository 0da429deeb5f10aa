"""What Fabric wraps around modules, optimizers and their state, and the Trainer around checkpoint plug-ins."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest import mock

from torch.nn import Module
from torch.optim import Optimizer

from ..namespace import fabric, pytorch

_Block = AbstractContextManager[Any]
FabricModule = fabric.wrappers._FabricModule
WrappingCheckpointIO = import_module(f"{pytorch.__name__}.plugins.io.wrapper")._WrappingCheckpointIO


def precision_and_module(wrapper: Any) -> tuple[Any, Module]:
    """What makes the forward pass of a module that Fabric has wrapped."""
    return wrapper._strategy.precision, wrapper._forward_module


def switch_mode(method: str, wrapper: Any, /, mode: bool = True) -> Any:
    """The wrapper's `train` or `eval`, in terms that Dynamo can trace. Its own `__setattr__` calls `dir`."""
    mode = mode if method == "train" else False
    wrapper._original_module.training = mode
    Module.__setattr__(wrapper, "training", mode)  # type: ignore[arg-type]
    for child in wrapper.children():
        child.train(mode)
    return wrapper


def blocking_sync_with(strategy: Any, block: Callable[[Module], _Block]) -> _Block:
    """Have `fabric.no_backward_sync(module)` enter `block(module)`."""
    control = SimpleNamespace(no_backward_sync=lambda module, enabled: block(module) if enabled else nullcontext())
    return mock.patch.object(strategy, "_backward_sync_control", control)


def unwrapped_optimizer(optimizer: Any) -> Optimizer | None:
    """The optimizer within Fabric's wrapper, or None if a callback is told of its steps."""
    if not isinstance(optimizer, fabric.wrappers._FabricOptimizer):
        return optimizer
    is_watched = any(hasattr(callback, "on_after_optimizer_step") for callback in optimizer._callbacks)
    return None if is_watched else optimizer.optimizer


def fabric_checkpoint(strategy: Any, state: dict[str, Any], filters: Any) -> dict[str, Any]:
    """Replace modules, optimizers and the like with their state dicts."""
    return strategy._convert_stateful_objects_in_state(state, filter=filters or {})
