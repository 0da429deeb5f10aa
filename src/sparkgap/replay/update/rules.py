"""What an optimizer's update consists of, written so that every number that can change is an input of the program."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

ROW = 8
"""The length of what `numbers` returns. The second is the weight decay, as a factor if it is decoupled."""
STEP = "step"

Group = dict[str, Any]
Clock = tuple[float, ...]
"""The number of the coming step, and then the values of a rule's other scalars."""


@dataclass(frozen=True, eq=False)
class Rule(ABC):
    """The settings of a group that shape its program. Equal rules are one object, which is the quickest to hash."""

    state_names: tuple[str, ...]
    """A parameter's state on the device."""
    maximize: bool = False
    decoupled: bool = False
    variant: Any = None

    scalar_names: ClassVar[tuple[str, ...]] = (STEP,)
    """Its state on the host, which does not depend on gradients. The count of steps comes first."""
    is_elementwise: ClassVar[bool] = True
    """Whether several parameters can be updated as one vector."""

    @classmethod
    @abstractmethod
    def of(cls, group: Group) -> "Rule":
        """Raises Unreplayable."""

    @classmethod
    @functools.cache
    def _shared(cls, *settings: Any) -> "Rule":
        return cls(*settings)

    @abstractmethod
    def numbers(self, group: Group, clock: Clock) -> list[float]: ...

    @abstractmethod
    def apply(self, members: Sequence[Tensor], grad: Tensor, state: Sequence[Tensor], row: Sequence[Tensor]) -> None:
        """Change parameters and their state in place. `grad` has its sign and any coupled decay, in float32."""

    def following(self, group: Group, clock: Clock) -> Clock:
        """The clock of the step after."""
        return (clock[0] + 1,)

    def start_values(self, group: Group, defaults: Group) -> dict[str, float]:
        """What new state is filled with, where that is not zero."""
        return {}

    def suited_to(self, parameter: Tensor) -> "Rule":
        """Only a rule that is not elementwise is asked. Raises Unreplayable."""
        return self

    def state_shape(self, name: str, shape: Sequence[int]) -> Sequence[int]:
        return shape


class Part(NamedTuple):
    """Consecutive parameters that are updated as one: a single parameter, or a pack of small ones."""

    rule: Rule
    row: int
    size: int
    joins_grads: bool = True
    """Whether the program returns one gradient for the part, or one for each member."""


Layout = tuple[Part, ...]
"""Updates of equal layout can share a program."""


@torch.no_grad()
def apply_update(
    layout: Layout, parameters: Sequence[Tensor], grads: Sequence[Tensor], rest: Sequence[Tensor]
) -> list[Tensor]:
    """Change the parameters and the optimizer's state in place, and return the gradients of the parts.

    `rest` is a vector of hyperparameters, followed by the state of each part.
    """
    numbers = rest[0].unbind()
    states = iter(rest[1:])
    part_grads: list[Tensor] = []
    start = 0
    for rule, row, size, joins_grads in layout:
        members = parameters[start : start + size]
        grad = join(grads[start : start + size])
        part_grads += [grad] if joins_grads else grads[start : start + size]
        own = numbers[row * ROW : (row + 1) * ROW]
        descent = -grad.float() if rule.maximize else grad.float()
        if not rule.decoupled:
            descent = descent + own[1] * join(members).float()
        rule.apply(members, descent, [next(states) for _ in rule.state_names], own)
        start += size
    return part_grads


def row_of(*numbers: Any) -> list[float]:
    return [*map(float, numbers), *[0.0] * (ROW - len(numbers))]


def join(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors]) if len(tensors) > 1 else tensors[0]


def store(target: Tensor, value: Tensor) -> Tensor:
    """Return the value as the state has rounded it."""
    return target.copy_(value).float()


def subtract(members: Sequence[Tensor], change: Tensor, factor: Tensor | None = None) -> None:
    """Take `change` from parameters, which `factor` shrinks first."""
    weights = join(members).float()
    weights = (weights if factor is None else weights * factor) - change.view(weights.shape)
    pieces = weights.split([member.numel() for member in members]) if len(members) > 1 else (weights,)
    for member, piece in zip(members, pieces, strict=True):
        member.copy_(piece.view(member.shape))
