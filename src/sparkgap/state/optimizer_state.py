"""Refuse saved state that does not fit its optimizer. torch loads any, and compares only the numbers of parameters."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

_MOMENTS = ("step", "exp_avg", "exp_avg_sq")
_NEEDED = {
    "Adadelta": ("step", "square_avg", "acc_delta"),
    "Adafactor": ("step",),
    "Adagrad": ("step", "sum"),
    "Adam": _MOMENTS,
    "Adamax": ("step", "exp_avg", "exp_inf"),
    "AdamW": _MOMENTS,
    "ASGD": ("step", "eta", "mu", "ax"),
    "NAdam": (*_MOMENTS, "mu_product"),
    "RAdam": _MOMENTS,
    "RMSprop": ("step", "square_avg"),
    "Rprop": ("step", "prev", "step_size"),
    "SparseAdam": _MOMENTS,
}
"""What each of torch's optimizers reads from a parameter's state, unless that is empty."""
_NEEDED_WITH = {"amsgrad": "max_exp_avg_sq", "centered": "grad_avg"}
_SCALARS = ("step", "eta", "mu", "mu_product")
_LIKE_THE_PARAMETER = {"momentum_buffer", "variance", *_NEEDED_WITH.values()}.union(*_NEEDED.values())


@contextmanager
def checking(optimizers: Iterable[Optimizer], path: object) -> Iterator[None]:
    """Check what the block loads. It is checked once loaded, since the user's hooks may have made it fit."""
    with ExitStack() as stack:
        for optimizer in optimizers:
            checked = partial(_load, optimizer, optimizer.load_state_dict, path)
            stack.enter_context(mock.patch.object(optimizer, "load_state_dict", checked))
        yield


def _load(optimizer: Optimizer, load: Any, path: object, *args: Any, **kwargs: Any) -> None:
    before: dict[str, Any] = {
        name: vars(optimizer)[name] for name in ("state", "param_groups") if name in vars(optimizer)
    }
    try:
        load(*args, **kwargs)
        if misfit := next(_misfits(optimizer), None):
            raise ValueError(misfit)
    except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
        vars(optimizer).update(before)
        reason = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(
            f"The optimizer state in {str(path)!r} does not fit this {type(optimizer).__name__}: {reason}. Resume with "
            "the optimizer and the parameters, in the same order, that wrote it, or load the weights alone."
        ) from error


def _misfits(optimizer: Optimizer) -> Iterator[str]:
    """Only torch's own steps are known. Another's may keep any shape, even under the same names."""
    step = inspect.unwrap(type(optimizer).step)
    if not getattr(step, "__module__", "").startswith("torch.optim."):
        return
    kind, number = step.__qualname__.partition(".")[0], 0
    for group in optimizer.param_groups:
        # Loading adds "differentiable" to the defaults of optimizers that have no such setting.
        for name in sorted(optimizer.defaults.keys() - group.keys() - {"differentiable"}):
            yield f"it has no setting {name!r}, so another kind of optimizer wrote it"
        needed = [*_NEEDED.get(kind, ()), *(name for flag, name in _NEEDED_WITH.items() if group.get(flag))]
        for parameter in group["params"]:
            state = {} if is_lazy(parameter) else optimizer.state.get(parameter, {})
            for name in needed if state else ():
                if state.get(name) is None:
                    yield f"parameter {number} has no {name!r}"
            for name, value in state.items():
                shape = _shape(name, parameter, group)
                found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
                if shape is not None and value is not None and found != shape:
                    yield f"{name!r} of parameter {number} is {found}, and should have the shape {shape}"
            number += 1


def _shape(name: str, parameter: Tensor, group: dict[str, Any]) -> tuple[int, ...] | None:
    shape = tuple(parameter.shape)
    if name in ("d", "prev_flat_grad") and "history_size" in group:  # LBFGS keeps all parameters in one vector.
        return (sum(p.numel() * (1 + p.is_complex()) for p in group["params"]),)
    if name == "row_var":
        return (*shape[:-1], 1)
    if name == "col_var":
        return (*shape[:-2], 1, *shape[-1:])
    return shape if name in _LIKE_THE_PARAMETER and name not in _SCALARS else None
