"""The rules of the optimizers that look at a parameter as a whole."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sparkgap.replay.update.rules import Clock, Group, Rule, row_of, store, subtract
from sparkgap.report.record import Unreplayable


class Adafactor(Rule):
    is_elementwise = False

    @classmethod
    def of(cls, group: Group) -> Rule:
        # torch then takes the precision of whichever parameter comes first among those with a gradient.
        if group["eps"][0] is None and len({parameter.dtype for parameter in group["params"]}) > 1:
            raise Unreplayable("makes an Adafactor with several dtypes in one group, and None in `eps`")
        return cls._shared(("variance",), bool(group["maximize"]), True)

    def suited_to(self, parameter: Tensor) -> Rule:
        return self._shared(("row_var", "col_var"), self.maximize, True) if parameter.dim() > 1 else self

    def state_shape(self, name: str, shape: Sequence[int]) -> Sequence[int]:
        if name == "variance":
            return shape
        return (*shape[:-1], 1) if name == "row_var" else (*shape[:-2], 1, shape[-1])

    def numbers(self, group: Group, clock: Clock) -> list[float]:
        step, lr, (eps, least_scale) = clock[0], float(group["lr"]), group["eps"]
        eps = torch.finfo(group["params"][0].dtype).eps if eps is None else eps
        rate, factor = min(lr, step**-0.5), 1 - lr * group["weight_decay"]
        return row_of(rate, factor, step ** group["beta2_decay"], eps, eps * eps, least_scale, group["d"])

    def apply(self, members: Sequence[Tensor], grad: Tensor, state: Sequence[Tensor], row: Sequence[Tensor]) -> None:
        rate, factor, weight, eps, least_variance, least_scale, threshold = row[:7]
        square = grad * grad
        news = [square] if len(state) == 1 else [square.mean(dim, keepdim=True) for dim in (-1, -2)]
        variance, *columns = [store(old, old.float().lerp(new, weight)) for old, new in zip(state, news, strict=True)]
        if columns:
            variance = variance * columns[0] / variance.mean(-2, keepdim=True).maximum(eps)
        direction = grad * variance.maximum(least_variance).rsqrt()
        scale, excess = _root_mean_square(members[0].float()), _root_mean_square(direction) / threshold
        # Unlike `maximum`, these keep one NaN from spreading to the whole parameter, as on the CPU.
        size = rate * torch.where(scale > least_scale, scale, least_scale) / torch.where(excess > 1, excess, 1.0)
        subtract(members, size * direction, factor)


class Muon(Rule):
    scalar_names = ()
    is_elementwise = False

    @classmethod
    def of(cls, group: Group) -> Rule:
        rounds, scaling = group["ns_steps"], group["adjust_lr_fn"] or "original"
        if rounds >= 100 or len(group["ns_coefficients"]) != 3 or scaling not in ("original", "match_rms_adamw"):
            raise Unreplayable("makes a Muon with settings that are not known")
        return cls._shared(("momentum_buffer",), False, True, (bool(group["nesterov"]), rounds, scaling))

    def suited_to(self, parameter: Tensor) -> Rule:
        if parameter.dim() != 2:
            raise Unreplayable("makes a Muon for a parameter that is no matrix")
        return self

    def numbers(self, group: Group, clock: Clock) -> list[float]:
        lr, momentum = float(group["lr"]), float(group["momentum"])
        factor = 1 - lr * group["weight_decay"]
        return row_of(lr, factor, momentum, 1 - momentum, group["eps"], *group["ns_coefficients"])

    def apply(self, members: Sequence[Tensor], grad: Tensor, state: Sequence[Tensor], row: Sequence[Tensor]) -> None:
        lr, factor, momentum, weight, eps, *coefficients = row
        (is_nesterov, rounds, scaling), (height, width) = self.variant, grad.shape
        velocity = store(state[0], state[0].float().lerp(grad, weight))
        x = _rounded(grad.lerp(velocity, momentum) if is_nesterov else velocity)
        x = _orthogonalised(x.T if height > width else x, rounds, eps, *coefficients)
        ratio = math.sqrt(max(1, height / width)) if scaling == "original" else math.sqrt(max(height, width)) / 5
        subtract(members, lr * ratio * (x.T if height > width else x), factor)


def _orthogonalised(x: Tensor, rounds: int, eps: Tensor, linear: Tensor, cubic: Tensor, quintic: Tensor) -> Tensor:
    """The Newton-Schulz iteration. It amplifies rounding, so it rounds where the CPU does: after each whole sum."""
    x = _rounded(x / _rounded(x.square().sum().sqrt()).maximum(eps))
    for _ in range(rounds):
        gram = _rounded(x @ x.T)
        x = _rounded(linear * x + _rounded(cubic * gram + quintic * (gram @ gram)) @ x)
    return x


def _rounded(x: Tensor) -> Tensor:
    return x.bfloat16().float()


def _root_mean_square(x: Tensor) -> Tensor:
    return x.square().mean().sqrt()
