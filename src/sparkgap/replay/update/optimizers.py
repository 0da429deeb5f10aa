"""Turn an optimizer's present groups and state into the inputs of an update."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from sparkgap.cluster.spec import Spec
from sparkgap.core import locations, torch_private
from sparkgap.engines import small
from sparkgap.engines.base import ReplayEngine
from sparkgap.replay.update import elementwise, matrices
from sparkgap.replay.update.packs import Pack
from sparkgap.replay.update.rules import ROW, STEP, Clock, Group, Layout, Part, Rule
from sparkgap.report.record import Unreplayable

_DTYPES = {torch.float32, torch.bfloat16, torch.float16}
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
_FIRST, _LATER = (1,), (2,)
"""The clocks of a rule that keeps no count."""


@dataclass
class Update:
    """One optimizer step that is ready to run. The optimizer's values are unchanged until `commit`."""

    optimizer: Optimizer
    parameters: list[Tensor] = field(default_factory=list)
    layout: Layout = ()
    tensors: list[Tensor] = field(default_factory=list)
    """A vector of hyperparameters, then the state of each part of the layout."""
    new_state: dict[Tensor, dict[str, Tensor]] = field(default_factory=dict)
    counters: list[Tensor] = field(default_factory=list)
    scalars: list[tuple[Tensor, float]] = field(default_factory=list)
    """The rest of the state on the host, with its values after the step."""

    def commit(self) -> None:
        """Do the bookkeeping of `optimizer.step`."""
        for parameter, state in self.new_state.items():
            self.optimizer.state[parameter].update(state)
        if self.counters:
            torch_private.increment(self.counters)
        for scalar, value in self.scalars:
            scalar.fill_(value)
        torch_private.note_step(self.optimizer)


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


@dataclass(eq=False)
class _Packed:
    """Small parameters of one group, and their packed state by name."""

    members: list[Tensor]
    state: dict[str, Pack] = field(default_factory=dict)


class Planner:
    """Plans the updates of known optimizers.

    A group's small parameters are packed at its first update. A pack is dissolved for good as soon as its members
    stop moving in step, or someone replaces their state.
    """

    def __init__(self, engine: ReplayEngine) -> None:
        self._engine = engine
        self._packed: dict[tuple[Optimizer, int], list[_Packed]] = {}
        self._rows: list[tuple[Rule, Group, Clock]] = []
        self._numbers: list[float] = []
        self._vector = torch.empty(0, device="cpu")

    def release(self) -> None:
        self._packed.clear()
        self._rows = []

    def upload_beside(self, tensors: Sequence[Tensor], layouts: Sequence[Spec] = ()) -> list[Tensor]:
        """Upload a batch, and in the same call the hyperparameters that the next update is likely to have."""
        try:
            numbers = [number for rule, group, clock in self._rows for number in rule.numbers(group, clock)]
        except (
            KeyError,
            TypeError,
            ValueError,
            ArithmeticError,
        ):  # The update itself reports a group that has been broken.
            numbers = []
        return self._upload(tensors, layouts, numbers) if numbers else self._engine.upload(tensors, layouts)

    def plan(self, optimizer: Optimizer, with_grad: Container[int]) -> Update:
        """Prepare a step for the parameters whose `id` is in `with_grad`. Raises Unreplayable."""
        by_group = [[p for p in group["params"] if id(p) in with_grad] for group in optimizer.param_groups]
        _check_parameters([parameter for parameters in by_group for parameter in parameters])
        update = Update(optimizer)
        layout: list[Part] = []
        numbers: list[float] = []
        self._rows = []
        for index, (group, parameters) in enumerate(zip(optimizer.param_groups, by_group, strict=True)):
            if not parameters:
                continue
            rule = _RULES[ruled_class(optimizer)].of(group)
            parts = self._gather_group(update, index, rule, parameters)
            # One row for the group, or else one for each part: two layouts, however the step counts drift apart.
            in_step = len({clock for _, _, clock in parts}) == 1
            for position, (suited, size, clock) in enumerate(parts):
                if position == 0 or not in_step:
                    numbers += rule.numbers(group, clock)
                    self._rows.append((rule, group, rule.following(group, clock)))
                # Only a lazy engine fills a pack of gradients without an operator.
                layout.append(Part(suited, len(numbers) // ROW - 1, size, self._engine.is_lazy))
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

    def _gather_group(
        self, update: Update, index: int, rule: Rule, parameters: list[Tensor]
    ) -> list[tuple[Rule, int, Clock]]:
        """Add parameters and their state to `update`. Returns each part's rule, size and clock."""
        key, group = (update.optimizer, index), update.optimizer.param_groups[index]
        if not rule.is_elementwise:
            states = _states_by_id(update)
            return [self._gather_single(update, group, rule.suited_to(each), each, states) for each in parameters]
        if key not in self._packed:
            self._packed[key] = self._pack_group(update, group, rule, parameters)
        states = _states_by_id(update)
        singles = dict(zip(map(id, parameters), parameters, strict=True))
        parts = []
        for packed in self._packed[key][:]:
            members = list(map(id, packed.members))
            is_complete = all(map(singles.__contains__, members))
            clock = _gather_pack(update, group, rule, packed, states) if is_complete else None
            if clock is None:
                for pack in packed.state.values():
                    pack.dissolve()
                self._packed[key].remove(packed)
            else:
                parts.append((rule, len(members), clock))
                for member in members:
                    del singles[member]
        return parts + [self._gather_single(update, group, rule, parameter, states) for parameter in singles.values()]

    def _pack_group(self, update: Update, group: Group, rule: Rule, parameters: list[Tensor]) -> list[_Packed]:
        batches = small.batches(p for p in parameters if p.dtype == parameters[0].dtype and self._engine.is_whole(p))
        return [packed for each in batches if (packed := self._pack(update, group, rule, each))]

    def _pack(self, update: Update, group: Group, rule: Rule, members: list[Tensor]) -> _Packed | None:
        dtype = members[0].dtype
        states = [update.optimizer.state.get(member) or {} for member in members]
        shapes = [member.shape for member in members]
        is_new = all(_is_new(rule, state) for state in states)
        if not is_new and not all(_is_regular(rule, *pair) for pair in zip(members, states, strict=True)):
            return None
        # Loading gives the scalars, but for the count, the dtype of their parameter.
        if not is_new and any(state[name].dtype != torch.float32 for state in states for name in rule.scalar_names[1:]):
            return None
        packed, starts = _Packed(members), rule.start_values(group, update.optimizer.defaults)
        for name in _names(rule):
            old = [] if is_new else [state[name] for state in states]
            if name in rule.scalar_names:
                values = list(map(float, old)) or [starts.get(name, 0)] * len(members)
                flat = torch.tensor(values, dtype=torch.float32, device="cpu")
            elif is_new:
                (flat,) = self._engine.upload([_full([sum(map(Tensor.numel, members))], starts.get(name, 0), dtype)])
            else:
                (flat,) = self._engine.upload([torch.cat([value.flatten() for value in self._engine.download(old)])])
            pack = packed.state[name] = Pack(flat, shapes, self._engine)
            if is_new:
                for member, view in zip(members, pack.views, strict=True):
                    update.new_state.setdefault(member, {})[name] = view
            else:
                pack.adopt(old)
        return packed

    def _gather_single(
        self, update: Update, group: Group, rule: Rule, parameter: Tensor, by_id: dict[int, dict[str, Any]]
    ) -> tuple[Rule, int, Clock]:
        update.parameters.append(parameter)
        if not rule.state_names:
            return rule, 1, _FIRST
        state = by_id.get(id(parameter)) or {}
        if _is_new(rule, state):
            starts = rule.start_values(group, update.optimizer.defaults)
            state = update.new_state[parameter] = self._new_state(rule, parameter, starts)
        elif not _is_regular(rule, parameter, state):
            raise Unreplayable("makes an optimizer whose state does not match its parameters")
        update.tensors += [state[name] for name in rule.state_names]
        if not rule.scalar_names:
            return rule, 1, _FIRST if parameter in update.new_state else _LATER
        for name in rule.scalar_names:
            if not state[name].is_cpu:  # Loading moves them, and the count too for a fused or capturable optimizer.
                state[name] = state[name].cpu()
        update.counters.append(state[STEP])
        clock: Clock = (state[STEP].item() + 1,)
        if len(rule.scalar_names) > 1:
            scalars = [state[name] for name in rule.scalar_names[1:]]
            clock += tuple(map(float, scalars))
            update.scalars += zip(scalars, rule.following(group, clock)[1:], strict=True)
        return rule, 1, clock

    def _new_state(self, rule: Rule, parameter: Tensor, starts: dict[str, float]) -> dict[str, Tensor]:
        state = {name: _full([], starts.get(name, 0), torch.float32) for name in rule.scalar_names}
        values = [
            _full([], starts.get(name, 0), parameter.dtype).expand(rule.state_shape(name, parameter.shape))
            for name in rule.state_names
        ]
        layouts = [parameter] * len(values) if all(value.shape == parameter.shape for value in values) else []
        state.update(zip(rule.state_names, self._engine.upload(values, layouts), strict=True))
        return state


def _states_by_id(update: Update) -> dict[int, dict[str, Any]]:
    """A tensor's own hash is a Python call."""
    states: dict[int, dict[str, Any]] = {}
    for source in (update.optimizer.state, update.new_state):
        states.update(zip(map(id, source), source.values(), strict=True))
    return states


def _gather_pack(
    update: Update, group: Group, rule: Rule, packed: _Packed, by_id: dict[int, dict[str, Any]]
) -> Clock | None:
    """Add a pack to `update` and return its clock, or None if the pack no longer applies."""
    is_new = packed.members[0] in update.new_state
    states = list(map(by_id.get, map(id, packed.members), repeat({}))) if packed.state else []
    if tuple(packed.state) != _names(rule) or len(set(map(_dtype, packed.members))) > 1:
        return None
    if not all(pack.holds(list(map(dict.get, states, repeat(name)))) for name, pack in packed.state.items()):
        return None
    clock: Clock = _FIRST if is_new else _LATER
    if rule.scalar_names:
        scalars = [packed.state[name].flat for name in rule.scalar_names]
        values = [value for scalar in scalars for value in set(scalar.tolist())]
        if len(values) > len(scalars):
            return None
        clock = (values[0] + 1, *values[1:])
        update.counters.append(scalars[0])
        if len(scalars) > 1:
            update.scalars += zip(scalars[1:], rule.following(group, clock)[1:], strict=True)
    update.parameters += packed.members
    update.tensors += [packed.state[name].flat for name in rule.state_names]
    return clock


def _check_parameters(parameters: Sequence[Tensor]) -> None:
    if not set(map(_dtype, parameters)) <= _DTYPES or any(map(_is_cpu, parameters)):
        odd = next(parameter for parameter in parameters if parameter.dtype not in _DTYPES or parameter.is_cpu)
        raise Unreplayable(f"optimizes a {odd.dtype} parameter on {odd.device}")
    if len(set(map(torch_private.storage_id, parameters))) < len(parameters):
        raise Unreplayable("optimizes parameters that share memory")


def _names(rule: Rule) -> tuple[str, ...]:
    return rule.scalar_names + rule.state_names


def _is_new(rule: Rule, state: dict[str, Any]) -> bool:
    return not rule.state_names or state.get(rule.state_names[0]) is None


def _is_regular(rule: Rule, parameter: Tensor, state: dict[str, Any]) -> bool:
    for name in rule.state_names:
        tensor = state.get(name)
        if type(tensor) is not Tensor or tensor.is_cpu or tensor.dtype != parameter.dtype:
            return False
    for name in rule.scalar_names:  # noqa: SIM110  # A generator takes longer, for each parameter at each step.
        if type(state.get(name)) is not Tensor:
            return False
    return True


def _full(shape: Sequence[int], value: float, dtype: torch.dtype) -> Tensor:
    return torch.full(shape, value, dtype=dtype, device="cpu")
