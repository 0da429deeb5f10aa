"""The updates of SGD, Adam and AdamW, written so that every number that can change is an input of the program."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from sparkgap import torch_private
from sparkgap.backends.base import Runtime
from sparkgap.replay import locations
from sparkgap.replay.report import Unreplayable

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_ROW = 8


class _SGDRule(NamedTuple):
    maximize: bool
    nesterov: bool
    state_names: tuple[str, ...]

    @classmethod
    def of(cls, group: dict[str, Any]) -> "_SGDRule":
        return cls(bool(group["maximize"]), bool(group["nesterov"]), ("momentum_buffer",) if group["momentum"] else ())

    def numbers(self, group: dict[str, Any], step: float) -> list[float]:
        # The first step copies the gradient into the buffer, which is an undamped update of zeros.
        weight = 1 - group["dampening"] if step > 1 else 1
        return [float(group["lr"]), float(group["weight_decay"]), float(group["momentum"]), float(weight), 0, 0, 0, 0]

    def apply(self, weight: Tensor, grad: Tensor, state: Sequence[Tensor], numbers: Sequence[Tensor]) -> Tensor:
        lr, decay, momentum, grad_weight = numbers[:4]
        grad = grad + decay * weight
        if state:
            velocity = _store(state[0], state[0].float() * momentum + grad_weight * grad)
            grad = grad + momentum * velocity if self.nesterov else velocity
        return weight - lr * grad


class _AdamRule(NamedTuple):
    maximize: bool
    decoupled: bool
    state_names: tuple[str, ...]

    @classmethod
    def of(cls, group: dict[str, Any]) -> "_AdamRule":
        names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
        return cls(
            bool(group["maximize"]), bool(group["decoupled_weight_decay"]), names[: 3 if group["amsgrad"] else 2]
        )

    def numbers(self, group: dict[str, Any], step: float) -> list[float]:
        lr, decay, (beta1, beta2) = float(group["lr"]), float(group["weight_decay"]), map(float, group["betas"])
        decay = 1 - lr * decay if self.decoupled else decay
        step_size, correction = lr / (1 - beta1**step), (1 - beta2**step) ** 0.5
        return [step_size, decay, 1 - beta1, beta2, 1 - beta2, correction, float(group["eps"]), 0]

    def apply(self, weight: Tensor, grad: Tensor, state: Sequence[Tensor], numbers: Sequence[Tensor]) -> Tensor:
        step_size, decay, weight1, beta2, weight2, correction, eps = numbers[:7]
        if self.decoupled:
            weight = weight * decay
        else:
            grad = grad + decay * weight
        mean = state[0].float()
        mean = _store(state[0], mean + weight1 * (grad - mean))
        square = _store(state[1], state[1].float() * beta2 + weight2 * grad * grad)
        if len(state) == 3:
            square = _store(state[2], torch.maximum(state[2].float(), square))
        return weight - step_size * (mean / (square.sqrt() / correction + eps))


def _store(target: Tensor, value: Tensor) -> Tensor:
    return target.copy_(value).float()


_RULES: dict[type, type[_SGDRule] | type[_AdamRule]] = {SGD: _SGDRule, Adam: _AdamRule, AdamW: _AdamRule}

Layout = tuple[tuple[_SGDRule | _AdamRule, int], ...]
"""For each parameter, its rule and its row of numbers. Updates of equal layout can share a program."""


@torch.no_grad()
def apply_update(layout: Layout, parameters: Sequence[Tensor], grads: Sequence[Tensor], rest: Sequence[Tensor]) -> None:
    """Change the parameters and the optimizer's state in place. `rest` is `Update.tensors`."""
    numbers = rest[0].to(parameters[0].device).unbind()
    states = iter(rest[1:])
    for (rule, row), parameter, grad in zip(layout, parameters, grads, strict=True):
        grad = -grad.float() if rule.maximize else grad.float()
        state = [next(states) for _ in rule.state_names]
        parameter.copy_(rule.apply(parameter.float(), grad, state, numbers[row * _ROW : (row + 1) * _ROW]))


@dataclass
class Update:
    """One optimizer step that is ready to run. The optimizer is unchanged until `commit`."""

    optimizer: Optimizer
    parameters: list[Tensor] = field(default_factory=list)
    layout: Layout = ()
    tensors: list[Tensor] = field(default_factory=list)
    """A host vector of hyperparameters, then the state of each parameter."""
    new_state: dict[Tensor, dict[str, Tensor]] = field(default_factory=dict)
    counters: list[Tensor] = field(default_factory=list)

    def commit(self) -> None:
        """Do the bookkeeping of `optimizer.step`."""
        for parameter, state in self.new_state.items():
            self.optimizer.state[parameter].update(state)
        if self.counters:
            torch_private.increment(self.counters)
        torch_private.note_step(self.optimizer)


def check_known(optimizer: Optimizer) -> None:
    """Raise Unreplayable unless `optimizer.step` does exactly what a rule here does."""
    name = type(optimizer).__name__
    if type(optimizer) not in _RULES:
        raise Unreplayable(f"makes a {name}, and only the updates of SGD, Adam and AdamW are replayed")
    if extension := torch_private.step_extension(optimizer):
        raise Unreplayable(f"hooks into {name}.step", locations.definition(extension))
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise Unreplayable(f"makes a {name} with differentiable=True")


def plan_update(optimizer: Optimizer, with_grad: Container[int], runtime: Runtime) -> Update:
    """Prepare the step of a known optimizer for the parameters whose `id` is in `with_grad`. Raises Unreplayable."""
    update = Update(optimizer)
    layout: list[tuple[_SGDRule | _AdamRule, int]] = []
    numbers: list[float] = []
    for group in optimizer.param_groups:
        rule = _RULES[type(optimizer)].of(group)
        parameters = [parameter for parameter in group["params"] if id(parameter) in with_grad]
        steps = [_gather_state(update, rule, parameter, runtime) for parameter in parameters]
        # One row for the group, or else one for each parameter: two layouts, however the step counts drift apart.
        in_step = len(set(steps)) == 1
        first = len(numbers) // _ROW
        layout += [(rule, first)] * len(steps) if in_step else [(rule, first + i) for i in range(len(steps))]
        for step in steps[:1] if in_step else steps:
            numbers += rule.numbers(group, step)
        update.parameters += parameters
    if len(set(map(torch_private.storage_id, update.parameters))) < len(update.parameters):
        raise Unreplayable("optimizes parameters that share memory")
    update.layout = tuple(layout)
    update.tensors.insert(0, torch.tensor(numbers, dtype=torch.float32, device="cpu"))
    return update


def _gather_state(update: Update, rule: _SGDRule | _AdamRule, parameter: Tensor, runtime: Runtime) -> float:
    """Add a parameter's state to `update`, and return the number of the coming step; for SGD, 1 or 2."""
    shape, dtype, device = parameter.shape, parameter.dtype, runtime.device
    if dtype not in _DTYPES or parameter.device != device:
        raise Unreplayable(f"optimizes a {dtype} parameter on {parameter.device}")
    if not rule.state_names:
        return 1
    counts = isinstance(rule, _AdamRule)
    state = update.optimizer.state.get(parameter)
    is_new = not state or state.get(rule.state_names[0]) is None
    if state is None or is_new:
        zeros = runtime.upload([torch.zeros(shape, dtype=dtype, device="cpu")] * len(rule.state_names))
        state = {"step": torch.zeros((), dtype=torch.float32, device="cpu")} if counts else {}
        state.update(zip(rule.state_names, zeros, strict=True))
        update.new_state[parameter] = state
    for name in rule.state_names:
        tensor = state.get(name)
        if not isinstance(tensor, Tensor) or tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
            raise Unreplayable(f"makes an optimizer whose state {name!r} does not match its parameter")
        update.tensors.append(tensor)
    if not counts:
        return 1 if is_new else 2
    counter = state["step"]
    if not (isinstance(counter, Tensor) and counter.is_cpu):  # Loading a fused or capturable state moves it.
        counter = state["step"] = torch.tensor(float(counter), dtype=torch.float32, device="cpu")
    update.counters.append(counter)
    return counter.item() + 1
