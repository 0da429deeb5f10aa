"""Turn an optimizer's present groups and state into the inputs of an update."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from sparkgap.cluster.spec import Spec
from sparkgap.core import locations, torch_private
from sparkgap.core.memo import Memo
from sparkgap.engines.base import ReplayEngine
from sparkgap.replay.update import elementwise, matrices
from sparkgap.replay.update.gathering import Gatherer, Update
from sparkgap.replay.update.rules import ROW, Clock, Group, Part, Rule
from sparkgap.report.record import Unreplayable

DTYPES = {torch.float32, torch.bfloat16, torch.float16}
_dtype, _is_cpu = attrgetter("dtype"), attrgetter("is_cpu")
_RULES: dict[Any, type[Rule]] = {
    optim.Adadelta: elementwise.Adadelta,
    optim.Adafactor: matrices.Adafactor,
    optim.Adagrad: elementwise.Adagrad,
    optim.Adam: elementwise.Adam,
    optim.Adamax: elementwise.Adamax,
    optim.AdamW: elementwise.Adam,
    optim.ASGD: elementwise.ASGD,
    optim.Muon: matrices.Muon,
    optim.NAdam: elementwise.NAdam,
    optim.RAdam: elementwise.RAdam,
    optim.RMSprop: elementwise.RMSprop,
    optim.Rprop: elementwise.Rprop,
    optim.SGD: elementwise.SGD,
}
_part = functools.cache(Part)


def ruled_class(optimizer: Optimizer) -> type[Optimizer] | None:
    """The class of torch.optim, with a rule, that the optimizer has or extends."""
    kind: Any = next((each for each in type(optimizer).__mro__ if each in _RULES), None)
    return kind if kind and torch_private.gathers_as(type(optimizer), kind) else None


def check_known(optimizer: Optimizer) -> None:
    """Raise Unreplayable unless `optimizer.step` does exactly what a rule does."""
    check_ruled(optimizer)
    extension = torch_private.step_extension(optimizer)
    if extension is None and type(optimizer).zero_grad is not Optimizer.zero_grad:
        extension = type(optimizer).zero_grad
    if extension:
        raise Unreplayable(f"extends {type(optimizer).__name__}'s step", locations.definition(extension))


def check_ruled(optimizer: Optimizer) -> None:
    """Raise Unreplayable unless a rule does what the `step` of the optimizer's class in torch.optim does."""
    name = type(optimizer).__name__
    if not ruled_class(optimizer):
        raise Unreplayable(f"makes a {name}, whose step cannot be compiled")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise Unreplayable(f"makes a {name} with differentiable=True")


class Planner:
    """Plans the updates of known optimizers."""

    def __init__(self, engine: ReplayEngine) -> None:
        self._engine = engine
        self._gatherer = Gatherer(engine)
        self._chosen: defaultdict[Optimizer, Memo[list[list[Tensor]]]] = defaultdict(Memo)
        self._rows: list[tuple[Rule, Group, Clock]] = []
        self._numbers: list[float] = []
        self._vector = torch.empty(0, device="cpu")

    def release(self) -> None:
        self._gatherer.release()
        self._chosen.clear()
        self._rows = []

    def upload_beside(self, tensors: Sequence[Tensor], layouts: Sequence[Spec] = ()) -> list[Tensor]:
        """Upload a batch, and in the same call the hyperparameters that the next update is likely to have."""
        try:
            numbers = [number for rule, group, clock in self._rows for number in rule.numbers(group, clock)]
        except (KeyError, TypeError, ValueError, ArithmeticError):
            numbers = []  # The update itself reports a group that has been broken.
        return self._upload(tensors, layouts, numbers) if numbers else self._engine.upload(tensors, layouts)

    def plan(self, optimizer: Optimizer, learners: Sequence[Tensor]) -> Update:
        """Prepare a step for those of its parameters that are among `learners`. Raises Unreplayable."""
        groups = [group["params"] for group in optimizer.param_groups]
        stamp = self._engine.arrangement(), list(map(len, groups))
        by_group = self._chosen[optimizer].get(list(chain(learners, *groups)), stamp, lambda: _choose(groups, learners))
        update = Update(optimizer)
        layout: list[Part] = []
        numbers: list[float] = []
        self._rows = []
        for index, (group, parameters) in enumerate(zip(optimizer.param_groups, by_group, strict=True)):
            if not parameters:
                continue
            rule = _RULES[ruled_class(optimizer)].of(group)
            parts = self._gatherer.gather(update, index, rule, parameters)
            # One row for the group, or else one for each part: two layouts, however the step counts drift apart.
            in_step = len({clock for _, _, clock in parts}) == 1
            for position, (suited, size, clock) in enumerate(parts):
                if position == 0 or not in_step:
                    numbers += rule.numbers(group, clock)
                    self._rows.append((rule, group, rule.following(group, clock)))
                # Only a lazy engine fills a pack of gradients without an operator.
                layout.append(_part(suited, len(numbers) // ROW - 1, size, self._engine.is_lazy))
        update.layout = tuple(layout)
        self._upload([], (), numbers)
        update.tensors.insert(0, self._vector)
        return update

    def _upload(self, tensors: Sequence[Tensor], layouts: Sequence[Spec], numbers: list[float]) -> list[Tensor]:
        """Upload tensors, and have `_vector` hold `numbers`."""
        if numbers == self._numbers:
            return self._engine.upload(tensors, layouts) if tensors else []
        vector = torch.from_numpy(np.array(numbers, dtype=np.float32))  # Several times faster than torch.tensor.
        *uploaded, self._vector = self._engine.upload([*tensors, vector], layouts)
        self._numbers = numbers
        return uploaded


def _choose(groups: Sequence[Sequence[Tensor]], learners: Sequence[Tensor]) -> list[list[Tensor]]:
    learning = set(map(id, learners))
    by_group = [[parameter for parameter in group if id(parameter) in learning] for group in groups]
    _check_parameters(list(chain(*by_group)))
    return by_group


def _check_parameters(parameters: Sequence[Tensor]) -> None:
    if not set(map(_dtype, parameters)) <= DTYPES or any(map(_is_cpu, parameters)):
        odd = next(parameter for parameter in parameters if parameter.dtype not in DTYPES or parameter.is_cpu)
        raise Unreplayable(f"optimizes a {odd.dtype} parameter on {odd.device}")
    if len(set(map(torch_private.storage_id, parameters))) < len(parameters):
        raise Unreplayable("optimizes parameters that share memory")
