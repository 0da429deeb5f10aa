"""How far the device's step lies from the CPU's, when both began it with the same weights."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

LIMIT = 1e-2
Tensors = Mapping[str, Tensor]


class State(NamedTuple):
    """What a batch leaves behind, on the host."""

    loss: Tensor | None
    gradients: Tensors
    weights: Tensors
    """Parameters and buffers."""


class Gap(NamedTuple):
    size: float
    step: int
    subject: str

    def __str__(self) -> str:
        return f"{self.size:.1e} in {self.subject} at step {self.step}"


def relative(actual: Tensor | None, expected: Tensor, floor: float = 0.0, scale: Tensor | None = None) -> float:
    """The norm of the error, as a share of that of `scale` or `expected`. `floor` adds to it for each element."""
    if actual is None or actual.shape != expected.shape:
        return math.inf
    actual, expected = _wide(actual), _wide(expected)
    is_same = (actual == expected) | (actual.isnan() & expected.isnan())
    error = float(torch.where(is_same, 0, actual - expected).norm())
    size = (_rms([expected if scale is None else scale]) + floor) * expected.numel() ** 0.5
    return 0.0 if error == 0 else error / size if size and math.isfinite(error) else math.inf


def noise_floor(gradients: Iterable[Tensor]) -> float:
    """A gradient that is zero in theory, as that of a bias before a batch norm, holds only the others' rounding."""
    return 1e-3 * _rms(gradients)


def of_step(step: int, actual: State, expected: State, before: Tensors, applied: Tensors) -> Iterator[Gap]:
    """`before` has the weights at the step's start, and `applied` the gradients that the CPU's optimizers saw."""
    if expected.loss is not None:
        yield Gap(relative(actual.loss, expected.loss, floor=1e-3), step, "the loss")
    floor = noise_floor(expected.gradients.values())
    for name, gradient in expected.gradients.items():
        yield Gap(relative(actual.gradients.get(name), gradient, floor), step, f"the gradient of {name}")
    floor = noise_floor(applied.values())
    for name, weight in expected.weights.items():
        found, old = actual.weights.get(name), before.get(name)
        change = _wide(weight) - _wide(old) if old is not None and old.shape == weight.shape else None
        if found is not None and found.shape == weight.shape and name in applied:
            # Adam gives a gradient of any size a full step, so near zero, rounding decides its direction.
            is_clear = applied[name].abs() > 0.05 * _rms([applied[name]]) + 0.1 * floor
            found = torch.where(is_clear, found, weight)
        # A weight is rounded by its own size, however little it changes.
        rounding = 1e-4 * _rms([weight]) + (0 if name in applied else 1e-5)
        yield Gap(relative(found, weight, rounding, change), step, f"the change of {name}")


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


def _rms(tensors: Iterable[Tensor]) -> float:
    """Of the finite elements."""
    sums = [(float(_wide(each).abs().nan_to_num(0, 0, 0).square().sum()), each.numel()) for each in tensors]
    return float((sum(total for total, _ in sums) / max(1, sum(count for _, count in sums))) ** 0.5)
