"""Find user code that Lightning calls in the middle of a step, where Dynamo does not see it."""

from collections.abc import Callable, Iterable
from typing import Any

from ..namespace import Callback, LightningModule, Precision, Trainer, pytorch
from ..private import loaders
from .precision import XLAPrecision


def before_backward(trainer: Trainer) -> Callable[..., Any] | None:
    """Code that runs between forward and backward, or replaces the latter. The two cannot be one program then."""
    shared = ("on_before_zero_grad", "on_before_backward")
    return (
        _override([trainer.lightning_module], LightningModule, (*shared, "optimizer_zero_grad", "backward"))
        or _override(trainer.callbacks, Callback, shared)  # type: ignore[attr-defined]
        or _override([trainer.precision_plugin], _stock_precision(trainer), ("pre_backward", "backward"))
        or _override(
            [trainer.strategy],
            _stock_strategy(trainer),
            ("training_step", "post_training_step", "pre_backward", "backward"),
        )
    )


def before_update(trainer: Trainer) -> Callable[..., Any] | None:
    """Code that runs between backward and the update. The update is a program of its own then."""
    shared = ("on_after_backward", "on_before_optimizer_step")
    clipping = ("clip_gradients", "clip_grad_by_norm", "clip_grad_by_value", "main_params")
    return (
        _override(
            [trainer.lightning_module], LightningModule, (*shared, "configure_gradient_clipping", "clip_gradients")
        )
        or _override(trainer.callbacks, Callback, shared)  # type: ignore[attr-defined]
        or _override([trainer.precision_plugin], _stock_precision(trainer), ("post_backward", *clipping))
        or _override([trainer.strategy], _stock_strategy(trainer), ("post_backward",))
    )


def around_update(trainer: Trainer) -> Callable[..., Any] | None:
    """Code that takes over the call of `optimizer.step`."""
    return _override([trainer.precision_plugin], _stock_precision(trainer), ("optimizer_step",))


def take_outputs(trainer: Trainer) -> bool:
    """Whether code other than Lightning's own is handed the outputs of each training step."""
    owners = [trainer.lightning_module, *trainer.callbacks]  # type: ignore[attr-defined]
    homes = [getattr(owner.on_train_batch_end, "__module__", None) or "" for owner in owners]
    return not all(home.startswith(f"{pytorch.__name__}.") for home in homes)


def batch_transfer(trainer: Trainer) -> Callable[..., Any] | None:
    """Code that takes over the move of a batch to the device."""
    return _override([loaders.transfer_hook_owner(trainer)], LightningModule, ("transfer_batch_to_device",))


def before_transfer(trainer: Trainer) -> Callable[..., Any] | None:
    """Code that expects to see a batch on the host."""
    owners = filter(None, [trainer.lightning_module, trainer.datamodule])  # type: ignore[attr-defined]
    return batch_transfer(trainer) or _override(owners, LightningModule, ("on_before_batch_transfer",))


def _stock_precision(trainer: Trainer) -> type:
    known = (XLAPrecision, pytorch.plugins.MixedPrecision, Precision)
    return next(cls for cls in known if isinstance(trainer.precision_plugin, cls))


def _stock_strategy(trainer: Trainer) -> type:
    return next(cls for cls in type(trainer.strategy).__mro__ if "_topology_class" in vars(cls))


def _override(owners: Iterable[Any], base: type, names: Iterable[str]) -> Callable[..., Any] | None:
    for owner in owners:
        for name in names:
            method = getattr(owner, name)
            if callable(method) and getattr(method, "__func__", None) is not getattr(base, name):
                return method
    return None
