"""The updates of SGD, Adam and AdamW, written so that every number that can change is an input of the program."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW

ROW = 8
"""The length of what `numbers` returns. The second is the weight decay, as a factor if it is decoupled."""


class SGDRule(NamedTuple):
    maximize: bool
    nesterov: bool
    state_names: tuple[str, ...]
    decoupled: bool = False

    @classmethod
    def of(cls, group: dict[str, Any]) -> "SGDRule":
        return cls(bool(group["maximize"]), bool(group["nesterov"]), ("momentum_buffer",) if group["momentum"] else ())

    def numbers(self, group: dict[str, Any], step: float) -> list[float]:
        # The first step copies the gradient into the buffer, which is an undamped update of zeros.
        weight = 1 - group["dampening"] if step > 1 else 1
        return [float(group["lr"]), float(group["weight_decay"]), float(group["momentum"]), float(weight), 0, 0, 0, 0]

    def change(self, grad: Tensor, state: Sequence[Tensor], numbers: Sequence[Tensor]) -> Tensor:
        lr, _, momentum, grad_weight = numbers[:4]
        if state:
            velocity = _store(state[0], state[0].float() * momentum + grad_weight * grad)
            grad = grad + momentum * velocity if self.nesterov else velocity
        return lr * grad


class AdamRule(NamedTuple):
    maximize: bool
    decoupled: bool
    state_names: tuple[str, ...]

    @classmethod
    def of(cls, group: dict[str, Any]) -> "AdamRule":
        names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
        return cls(
            bool(group["maximize"]), bool(group["decoupled_weight_decay"]), names[: 3 if group["amsgrad"] else 2]
        )

    def numbers(self, group: dict[str, Any], step: float) -> list[float]:
        lr, decay, (beta1, beta2) = float(group["lr"]), float(group["weight_decay"]), map(float, group["betas"])
        decay = 1 - lr * decay if self.decoupled else decay
        step_size, correction = lr / (1 - beta1**step), (1 - beta2**step) ** 0.5
        return [step_size, decay, 1 - beta1, beta2, 1 - beta2, correction, float(group["eps"]), 0]

    def change(self, grad: Tensor, state: Sequence[Tensor], numbers: Sequence[Tensor]) -> Tensor:
        step_size, _, weight1, beta2, weight2, correction, eps = numbers[:7]
        mean = state[0].float()
        mean = _store(state[0], mean + weight1 * (grad - mean))
        square = _store(state[1], state[1].float() * beta2 + weight2 * grad * grad)
        if len(state) == 3:
            square = _store(state[2], torch.maximum(state[2].float(), square))
        return step_size * (mean / (square.sqrt() / correction + eps))


def _store(target: Tensor, value: Tensor) -> Tensor:
    return target.copy_(value).float()


Rule = SGDRule | AdamRule
RULES: dict[type, type[Rule]] = {SGD: SGDRule, Adam: AdamRule, AdamW: AdamRule}


class Part(NamedTuple):
    """Consecutive parameters that are updated as one: a single parameter, or a pack of small ones."""

    rule: Rule
    row: int
    size: int


Layout = tuple[Part, ...]
"""Updates of equal layout can share a program."""


@torch.no_grad()
def apply_update(
    layout: Layout, parameters: Sequence[Tensor], grads: Sequence[Tensor], rest: Sequence[Tensor]
) -> list[Tensor]:
    """Change the parameters and the optimizer's state in place, and return the gradient of each part.

    `rest` is a vector of hyperparameters, followed by the state of each part.
    """
    numbers = rest[0].unbind()
    states = iter(rest[1:])
    part_grads = []
    start = 0
    for rule, row, size in layout:
        members = parameters[start : start + size]
        grad = _join(grads[start : start + size])
        part_grads.append(grad)
        state = [next(states) for _ in rule.state_names]
        own = numbers[row * ROW : (row + 1) * ROW]
        descent = -grad.float() if rule.maximize else grad.float()
        if not rule.decoupled:
            descent = descent + own[1] * _join(members).float()
        change = rule.change(descent, state, own)
        pieces = change.split([member.numel() for member in members]) if size > 1 else (change,)
        for member, piece in zip(members, pieces, strict=True):
            weight = member.float() * own[1] if rule.decoupled else member.float()
            member.copy_(weight - piece.view(member.shape))
        start += size
    return part_grads


def _join(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors]) if len(tensors) > 1 else tensors[0]
