"""The operations that sparkgap adds to Dynamo's graph."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from sparkgap.engines.lazy import bounds


@fx.node.has_side_effect
def require(holds: Tensor, subject: str, complaint: str, error: type[Exception] = ValueError) -> None:
    """Raise unless `holds` is true: at once on the host, or else with a later download."""
    if not holds.is_cpu:
        bounds.complain_if(~holds, subject, complaint, error)
    elif not holds:
        raise error(f"{subject} {complaint}")


@fx.node.has_side_effect
def assign_data(tensor: Tensor, value: Tensor) -> None:
    tensor.data = value


def number(function: Callable[..., float]) -> Callable[..., float]:
    """A graph can call only what its code can name, which a generator's method is not."""

    def number(*args: Any) -> float:
        return function(*args)

    return number


@fx.node.has_side_effect
def keep(number: float) -> None:
    """Dynamo would drop a draw whose value does not matter, and so shift all later ones."""


def constant(on_host: Tensor, like: Tensor) -> Callable[[], Tensor]:
    """A function that gives the values on the device of `like`. A program holds them, so no step uploads them."""
    device = like.device

    def constant() -> Tensor:
        return on_host.to(device)

    return constant
