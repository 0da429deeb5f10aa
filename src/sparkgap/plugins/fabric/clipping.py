"""Recognise the calls by which a loop clips the gradients of an optimizer."""

import inspect
from typing import Any

from torch import Tensor
from torch.nn.utils.clip_grad import clip_grad_norm_, clip_grad_value_
from torch.optim import Optimizer

from sparkgap.replay.capture.calls import Call
from sparkgap.replay.clipper import clip_by_value
from sparkgap.replay.update.clipping import Clipping
from sparkgap.replay.updater import parameters_of

from ..namespace import Fabric
from . import precision

_OF_STRATEGY = ("clip_gradients_norm", "clip_gradients_value")


def is_function(callee: Any) -> bool:
    return callee is clip_grad_norm_ or callee is clip_grad_value_ or callee is clip_by_value


def is_clipping(call: Call) -> bool:
    return is_function(call.owner) or (isinstance(call.owner, Fabric) and call.name == "clip_gradients")


def within_program(call: Call, optimizer: Optimizer) -> Clipping | None:
    """What has the call's effect, if it clips just the parameters of that optimizer, and in a usual way."""
    is_fabrics = isinstance(call.owner, Fabric)
    if is_fabrics and not _is_stock(call.owner.strategy):
        return None
    try:
        bound = inspect.signature(call.owner.clip_gradients if is_fabrics else call.owner).bind(
            *call.args, **call.kwargs
        )
    except TypeError:  # The call itself will say so.
        return None
    bound.apply_defaults()
    given: Any = bound.arguments
    clipped = (
        parameters_of(given["optimizer"]) if isinstance(given.get("optimizer"), Optimizer) else given.get("parameters")
    )
    clipped = [clipped] if isinstance(clipped, Tensor) else clipped
    if not isinstance(clipped, list | tuple) or _learning(clipped) != _learning(parameters_of(optimizer)):
        return None
    value, norm = given.get("clip_val", given.get("clip_value")), given.get("max_norm")
    if norm is None and type(value) in (int, float):
        return Clipping(False, float(value))
    if (
        value is None
        and type(norm) in (int, float)
        and type(given["norm_type"]) in (int, float)
        and given["norm_type"] == 2
    ):
        return Clipping(True, float(norm), returns_norm=True, needs_finite=bool(given["error_if_nonfinite"]))
    return None


def _learning(parameters: Any) -> list[int]:
    return sorted(id(each) for each in parameters if each.requires_grad or each.grad is not None)


def _is_stock(strategy: Any) -> bool:
    own = next((cls for cls in type(strategy).__mro__ if "_topology_class" in vars(cls)), None)
    has_stock_methods = all(getattr(type(strategy), name) is getattr(own, name, None) for name in _OF_STRATEGY)
    return has_stock_methods and precision.is_stock(strategy.precision)
