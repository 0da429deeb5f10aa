"""The rules of the optimizers that treat each element of a parameter by itself."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sparkgap.replay.update.rules import STEP, Clock, Group, Rule, join, row_of, store, subtract

_MOMENTS = ("exp_avg", "exp_avg_sq")


class _Descent(Rule):
    """A rule whose change does not depend on the weights."""

    @abstractmethod
    def change(self, grad: Tensor, state: Sequence[Tensor], row: Sequence[Tensor]) -> Tensor: ...

    def apply(self, members: Sequence[Tensor], grad: Tensor, state: Sequence[Tensor], row: Sequence[Tensor]) -> None:
        subtract(members, self.change(grad, state, row), row[1] if self.decoupled else None)

    def _decay(self, group: Group) -> float:
        decay = float(group["weight_decay"])
        return 1 - float(group["lr"]) * decay if self.decoupled else decay


class SGD(_Descent):
    scalar_names = ()

    @classmethod
    def of(cls, group: Group) -> Rule:
        names = ("momentum_buffer",) if group["momentum"] else ()
        return cls._shared(names, bool(group["maximize"]), False, bool(group["nesterov"]))

    def numbers(self, group: Group, clock: Clock) -> list[float]:
        # The first step copies the gradient into the buffer, which is an undamped update of zeros.
        weight = 1 - group["dampening"] if clock[0] > 1 else 1
        return [float(group["lr"]), float(group["weight_decay"]), float(group["momentum"]), float(weight), 0, 0, 0, 0]

    def change(self, grad: Tensor, state: Sequence[Tensor], row: Sequence[Tensor]) -> Tensor:
        lr, _, momentum, grad_weight = row[:4]
        is_nesterov = self.variant
        if state:
            velocity = store(state[0], state[0].float() * momentum + grad_weight * grad)
            grad = grad + momentum * velocity if is_nesterov else velocity
        return lr * grad


class Adam(_Descent):
    @classmethod
    def of(cls, group: Group) -> Rule:
        names = (*_MOMENTS, "max_exp_avg_sq") if group["amsgrad"] else _MOMENTS
        return cls._shared(names, bool(group["maximize"]), bool(group["decoupled_weight_decay"]))

    def numbers(self, group: Group, clock: Clock) -> list[float]:
        step, (beta1, beta2) = clock[0], map(float, group["betas"])
        step_size, correction = float(group["lr"]) / (1 - beta1**step), (1 - beta2**step) ** 0.5
        return [step_size, self._decay(group), 1 - beta1, beta2, 1 - beta2, correction, float(group["eps"]), 0]

    def change(self, grad: Tensor, state: Sequence[Tensor], row: Sequence[Tensor]) -> Tensor:
        step_size, _, weight1, beta2, weight2, correction, eps = row[:7]
        mean, square = _mean(state[0], grad, weight1), _mean_square(state[1], grad, beta2, weight2)
        if len(state) == 3:
            square = store(state[2], torch.maximum(state[2].float(), square))
        return step_size * (mean / (square.sqrt() / correction + eps))


class NAdam(_Descent):
    scalar_names = (STEP, "mu_product")

    @classmethod
    def of(cls, group: Group) -> Rule:
        return cls._shared(_MOMENTS, bool(group["maximize"]), bool(group["decoupled_weight_decay"]))

    def start_values(self, group: Group, defaults: Group) -> dict[str, float]:
        return {"mu_product": 1.0}

    def following(self, group: Group, clock: Clock) -> Clock:
        step, product = clock
        return step + 1, float(np.float32(product) * np.float32(self._momentum(group, step)))

    def numbers(self, group: Group, clock: Clock) -> list[float]:
        step, product = clock[0], self.following(group, clock)[1]
        lr, (beta1, beta2) = float(group["lr"]), map(float, group["betas"])
        now, coming = self._momentum(group, step), self._momentum(group, step + 1)
        of_grad, of_mean = lr * (1 - now) / (1 - product), lr * coming / (1 - product * coming)
        return row_of(of_grad, self._decay(group), 1 - beta1, beta2, 1 - beta2, 1 - beta2**step, group["eps"], of_mean)

    def change(self, grad: Tensor, state: Sequence[Tensor], row: Sequence[Tensor]) -> Tensor:
        of_grad, _, weight1, beta2, weight2, correction, eps, of_mean = row
        mean, square = _mean(state[0], grad, weight1), _mean_square(state[1], grad, beta2, weight2)
        return (of_grad * grad + of_mean * mean) / ((square / correction).sqrt() + eps)

    @staticmethod
    def _momentum(group: Group, step: float) -> float:
        return float(group["betas"][0]) * float(1 - 0.96 ** (step * group["momentum_decay"]) / 2)


class RAdam(_Descent):
    @classmethod
    def of(cls, group: Group) -> Rule:
        return cls._shared(_MOMENTS, bool(group["maximize"]), bool(group["decoupled_weight_decay"]))

    def numbers(self, group: Group, clock: Clock) -> list[float]:
        step, (beta1, beta2) = clock[0], map(float, group["betas"])
        step_size, correction = float(group["lr"]) / (1 - beta1**step), 1 - beta2**step
        limit = 2 / (1 - beta2) - 1
        length = limit - 2 * step * beta2**step / correction  # Of the plain average that has the same variance.
        if is_adaptive := length > 5:
            step_size *= (correction * (length - 4) * (length - 2) * limit / (limit - 4) / (limit - 2) / length) ** 0.5
        return row_of(step_size, self._decay(group), 1 - beta1, beta2, 1 - beta2, group["eps"], is_adaptive)

    def change(self, grad: Tensor, state: Sequence[Tensor], row: Sequence[Tensor]) -> Tensor:
        step_size, _, weight1, beta2, weight2, eps, is_adaptive = row[:7]
        mean, square = _mean(state[0], grad, weight1), _mean_square(state[1], grad, beta2, weight2)
        return step_size * torch.where(is_adaptive > 0, mean / (square.sqrt() + eps), mean)


class Adamax(_Descent):
    @classmethod
    def of(cls, group: Group) -> Rule:
        return cls._shared(("exp_avg", "exp_inf"), bool(group["maximize"]))

    def numbers(self, group: Group, clock: Clock) -> list[float]:
        beta1, beta2 = map(float, group["betas"])
        return row_of(float(group["lr"]) / (1 - beta1 ** clock[0]), self._decay(group), 1 - beta1, beta2, group["eps"])

    def change(self, grad: Tensor, state: Sequence[Tensor], row: Sequence[Tensor]) -> Tensor:
        step_size, _, weight1, beta2, eps = row[:5]
        peak = store(state[1], torch.maximum(state[1].float() * beta2, grad.abs() + eps))
        return step_size * (_mean(state[0], grad, weight1) / peak)


class RMSprop(_Descent):
    @classmethod
    def of(cls, group: Group) -> Rule:
        wanted = {"square_avg": True, "momentum_buffer": group["momentum"] > 0, "grad_avg": group["centered"]}
        return cls._shared(tuple(filter(wanted.get, wanted)), bool(group["maximize"]))

    def numbers(self, group: Group, clock: Clock) -> list[float]:
        alpha = float(group["alpha"])
        return row_of(group["lr"], self._decay(group), alpha, 1 - alpha, group["eps"], group["momentum"])

    def change(self, grad: Tensor, state: Sequence[Tensor], row: Sequence[Tensor]) -> Tensor:
        lr, _, alpha, weight, eps, momentum = row[:6]
        variance = _mean_square(state[0], grad, alpha, weight)
        if "grad_avg" in self.state_names:
            variance = variance - _mean(state[-1], grad, weight).square()
        scaled = grad / (variance.sqrt() + eps)
        if "momentum_buffer" in self.state_names:
            scaled = store(state[1], state[1].float() * momentum + scaled)
        return lr * scaled


class Adagrad(_Descent):
    @classmethod
    def of(cls, group: Group) -> Rule:
        return cls._shared(("sum",), bool(group["maximize"]))

    def start_values(self, group: Group, defaults: Group) -> dict[str, float]:
        return {"sum": float(defaults["initial_accumulator_value"])}  # torch ignores a group's own.

    def numbers(self, group: Group, clock: Clock) -> list[float]:
        return row_of(float(group["lr"]) / (1 + (clock[0] - 1) * group["lr_decay"]), self._decay(group), group["eps"])

    def change(self, grad: Tensor, state: Sequence[Tensor], row: Sequence[Tensor]) -> Tensor:
        step_size, _, eps = row[:3]
        return step_size * (grad / (store(state[0], state[0].float() + grad * grad).sqrt() + eps))


class Adadelta(_Descent):
    @classmethod
    def of(cls, group: Group) -> Rule:
        return cls._shared(("square_avg", "acc_delta"), bool(group["maximize"]))

    def numbers(self, group: Group, clock: Clock) -> list[float]:
        rho = float(group["rho"])
        return row_of(group["lr"], self._decay(group), rho, 1 - rho, group["eps"])

    def change(self, grad: Tensor, state: Sequence[Tensor], row: Sequence[Tensor]) -> Tensor:
        lr, _, rho, weight, eps = row[:5]
        delta = (state[1].float() + eps).sqrt() / (_mean_square(state[0], grad, rho, weight) + eps).sqrt() * grad
        _mean_square(state[1], delta, rho, weight)
        return lr * delta


class Rprop(_Descent):
    @classmethod
    def of(cls, group: Group) -> Rule:
        return cls._shared(("prev", "step_size"), bool(group["maximize"]), True)

    def start_values(self, group: Group, defaults: Group) -> dict[str, float]:
        return {"step_size": float(group["lr"])}

    def numbers(self, group: Group, clock: Clock) -> list[float]:
        return row_of(0, 1, *group["etas"], *group["step_sizes"])

    def change(self, grad: Tensor, state: Sequence[Tensor], row: Sequence[Tensor]) -> Tensor:
        shrinking, growth, smallest, largest = row[2:6]
        agreement = grad.to(state[0].dtype) * state[0]
        factor = torch.where(agreement < 0, shrinking, torch.where(agreement > 0, growth, 1.0))
        size = store(state[1], (state[1].float() * factor).maximum(smallest).minimum(largest))
        return size * store(state[0], grad.masked_fill(agreement < 0, 0)).sign()


class ASGD(Rule):
    scalar_names = (STEP, "eta", "mu")

    @classmethod
    def of(cls, group: Group) -> Rule:
        return cls._shared(("ax",), bool(group["maximize"]))

    def start_values(self, group: Group, defaults: Group) -> dict[str, float]:
        return {"eta": float(group["lr"]), "mu": 1.0}

    def following(self, group: Group, clock: Clock) -> Clock:
        step, lr = clock[0], float(group["lr"])
        rate, weight = lr / (1 + group["lambd"] * lr * step) ** group["alpha"], 1 / max(1, step - group["t0"])
        return step + 1, float(np.float32(rate)), float(np.float32(weight))

    def numbers(self, group: Group, clock: Clock) -> list[float]:
        _, rate, weight = clock
        return row_of(rate, group["weight_decay"], 1 - group["lambd"] * rate, weight)

    def apply(self, members: Sequence[Tensor], grad: Tensor, state: Sequence[Tensor], row: Sequence[Tensor]) -> None:
        rate, _, factor, weight = row[:4]
        subtract(members, rate * grad, factor)
        new, average = join(members).float(), state[0].float()
        store(state[0], torch.where(weight == 1, new, average + weight * (new - average)))


def _mean(state: Tensor, value: Tensor, weight: Tensor) -> Tensor:
    mean = state.float()
    return store(state, mean + weight * (value - mean))


def _mean_square(state: Tensor, value: Tensor, kept: Tensor, weight: Tensor) -> Tensor:
    return store(state, state.float() * kept + weight * value * value)
