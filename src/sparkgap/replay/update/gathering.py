"""Gather parameters and their state for an update. It is done at every step, so it works on whole lists at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, repeat
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sparkgap.core import torch_private
from sparkgap.core.memo import are_same
from sparkgap.engines import small
from sparkgap.engines.base import ReplayEngine
from sparkgap.engines.packs import Pack
from sparkgap.replay.update.rules import Clock, Group, Layout, Rule
from sparkgap.report.record import Unreplayable

_dtype, _is_cpu = attrgetter("dtype"), attrgetter("is_cpu")
_FIRST, _LATER = (1,), (2,)
"""The clocks of a rule that keeps no count."""

Gathered = tuple[Rule, int, Clock]
"""A part's rule, size and clock."""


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

    def states_of(self, parameters: list[Tensor]) -> list[dict[str, Any]]:
        return list(map(self._states.get, map(id, parameters), repeat({})))

    def start_state(self, parameter: Tensor, state: dict[str, Tensor]) -> None:
        self._states[id(parameter)] = self.new_state[parameter] = state

    @cached_property
    def _states(self) -> dict[int, dict[str, Any]]:
        """By the parameter's `id`, since a tensor's own hash is a Python call."""
        return dict(zip(map(id, self.optimizer.state), self.optimizer.state.values(), strict=True))

    def commit(self) -> None:
        """Do the bookkeeping of `optimizer.step`."""
        for parameter, state in self.new_state.items():
            self.optimizer.state[parameter].update(state)
        if self.counters:
            torch_private.increment(self.counters)
        for scalar, value in self.scalars:
            scalar.fill_(value)
        torch_private.note_step(self.optimizer)


@dataclass(eq=False)
class _Packed:
    """Small parameters of one group, and their packed state by name."""

    members: list[Tensor]
    state: dict[str, Pack] = field(default_factory=dict)
    _tables: list[dict[Any, Any]] = field(default_factory=list)
    """The optimizer's state, and its entry for each member."""
    _stamp: object = None

    def is_in_place(self, update: Update, arrangement: object) -> bool:
        """Whether the members still have one dtype, and the views for their state."""
        table = update.optimizer.state
        if self._tables and self._tables[0] is table and self._stamp == self._stamp_now(arrangement):
            return all(map(Pack.is_intact, self.state.values()))
        entries = update.states_of(self.members)
        holds = all(map(Pack.holds, self.state.values(), _columns(entries, list(self.state))))
        if not holds or len(set(map(_dtype, self.members))) > 1:
            return False
        self._tables = [table, *entries] if isinstance(table, dict) and not update.new_state else []
        self._stamp = self._stamp_now(arrangement)
        return True

    def _stamp_now(self, arrangement: object) -> object:
        return arrangement, list(map(torch_private.dict_version, self._tables))


@dataclass
class _Division:
    """A group's packs, and which parameters they left over in its latest update."""

    packs: list[_Packed]
    parameters: list[Tensor] = field(default_factory=list)
    singles: list[Tensor] = field(default_factory=list)

    def divide(self, parameters: list[Tensor]) -> None:
        present = set(map(id, parameters))
        for packed in [each for each in self.packs if not present.issuperset(map(id, each.members))]:
            self.dissolve(packed)
        members = {id(member) for packed in self.packs for member in packed.members}
        self.parameters, self.singles = parameters, [each for each in parameters if id(each) not in members]

    def dissolve(self, packed: _Packed) -> None:
        for pack in packed.state.values():
            pack.dissolve()
        self.packs.remove(packed)


class Gatherer:
    """A group's small parameters are packed at its first update.

    A pack is dissolved for good as soon as its members stop moving in step, or someone replaces their state.
    """

    def __init__(self, engine: ReplayEngine) -> None:
        self._engine = engine
        self._divisions: dict[tuple[Optimizer, int], _Division] = {}

    def release(self) -> None:
        self._divisions.clear()

    def gather(self, update: Update, index: int, rule: Rule, parameters: list[Tensor]) -> list[Gathered]:
        """Add these parameters of one group, and their state, to `update`. Raises Unreplayable."""
        key, group = (update.optimizer, index), update.optimizer.param_groups[index]
        if not rule.is_elementwise:
            return [self._gather_singles(update, group, rule.suited_to(p), [p])[0] for p in parameters]
        if key not in self._divisions:
            self._divisions[key] = _Division(self._pack_group(update, group, rule, parameters))
        division, parts = self._divisions[key], []
        if not are_same(parameters, division.parameters):
            division.divide(parameters)
        for packed in division.packs[:]:
            applies = tuple(packed.state) == _names(rule) and packed.is_in_place(update, self._engine.arrangement())
            if applies and (clock := _gather_pack(update, group, rule, packed)):
                parts.append((rule, len(packed.members), clock))
            else:
                division.dissolve(packed)
                division.divide(parameters)
        return parts + self._gather_singles(update, group, rule, division.singles)

    def _pack_group(self, update: Update, group: Group, rule: Rule, parameters: list[Tensor]) -> list[_Packed]:
        batches = small.batches(p for p in parameters if p.dtype == parameters[0].dtype and self._engine.is_whole(p))
        return [packed for each in batches if (packed := self._pack(update, group, rule, each))]

    def _pack(self, update: Update, group: Group, rule: Rule, members: list[Tensor]) -> _Packed | None:
        dtype = members[0].dtype
        states = update.states_of(members)
        shapes = [member.shape for member in members]
        is_new = all(_is_new(rule, state) for state in states)
        if not is_new and not _are_regular(rule, members, _columns(states, _names(rule))):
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
            if not is_new:
                pack.adopt(old)
        for position, member in enumerate(members) if is_new and packed.state else ():
            update.start_state(member, {name: pack.views[position] for name, pack in packed.state.items()})
        return packed

    def _gather_singles(self, update: Update, group: Group, rule: Rule, parameters: list[Tensor]) -> list[Gathered]:
        update.parameters += parameters
        if not parameters or not rule.state_names:
            return [(rule, 1, _FIRST)] * len(parameters)
        states, count = update.states_of(parameters), len(rule.scalar_names)
        columns = _columns(states, _names(rule))
        if not _are_regular(rule, parameters, columns) or not all(map(_is_cpu, chain(*columns[:count]))):
            states = [self._readied(update, group, rule, *pair) for pair in zip(parameters, states, strict=True)]
            columns = _columns(states, _names(rule))
        update.tensors += chain.from_iterable(zip(*columns[count:], strict=True))
        if not count:
            new = set(map(id, update.new_state))
            return [(rule, 1, _FIRST if id(parameter) in new else _LATER) for parameter in parameters]
        counters, *others = columns[:count]
        update.counters += counters
        steps = [step + 1 for step in map(Tensor.item, counters)]
        clocks = list(zip(steps, *(map(float, column) for column in others), strict=True))
        for clock, *scalars in zip(clocks, *others, strict=True) if others else ():
            update.scalars += zip(scalars, rule.following(group, clock)[1:], strict=True)
        return list(zip(repeat(rule), repeat(1), clocks))

    def _readied(
        self, update: Update, group: Group, rule: Rule, parameter: Tensor, state: dict[str, Any]
    ) -> dict[str, Any]:
        if _is_new(rule, state):
            starts = rule.start_values(group, update.optimizer.defaults)
            state = self._new_state(rule, parameter, starts)
            update.start_state(parameter, state)
        elif not _are_regular(rule, [parameter], _columns([state], _names(rule))):
            raise Unreplayable("makes an optimizer whose state does not match its parameters")
        for name in rule.scalar_names:  # Loading moves them, and the count too for a fused or capturable optimizer.
            state[name] = state[name].cpu()
        return state

    def _new_state(self, rule: Rule, parameter: Tensor, starts: dict[str, float]) -> dict[str, Tensor]:
        state = {name: _full([], starts.get(name, 0), torch.float32) for name in rule.scalar_names}
        values = [
            _full([], starts.get(name, 0), parameter.dtype).expand(rule.state_shape(name, parameter.shape))
            for name in rule.state_names
        ]
        layouts = [parameter] * len(values) if all(value.shape == parameter.shape for value in values) else []
        state.update(zip(rule.state_names, self._engine.upload(values, layouts), strict=True))
        return state


def _columns(states: list[dict[str, Any]], names: Sequence[str]) -> list[list[Any]]:
    return [list(map(dict.get, states, repeat(name))) for name in names]


def _gather_pack(update: Update, group: Group, rule: Rule, packed: _Packed) -> Clock | None:
    """Add a pack to `update` and return its clock, or None if its members are no longer in step."""
    clock: Clock = _FIRST if update.new_state and packed.members[0] in update.new_state else _LATER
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


def _names(rule: Rule) -> tuple[str, ...]:
    return rule.scalar_names + rule.state_names


def _is_new(rule: Rule, state: dict[str, Any]) -> bool:
    return not rule.state_names or state.get(rule.state_names[0]) is None


def _are_regular(rule: Rule, parameters: list[Tensor], columns: list[list[Any]]) -> bool:
    """`columns` has the parameters' state, in the order of `_names`."""
    if not set(map(type, chain(*columns))) <= {Tensor}:
        return False
    dtypes, on_device = list(map(_dtype, parameters)), columns[len(rule.scalar_names) :]
    return all(list(map(_dtype, column)) == dtypes and not any(map(_is_cpu, column)) for column in on_device)


def _full(shape: Sequence[int], value: float, dtype: torch.dtype) -> Tensor:
    return torch.full(shape, value, dtype=dtype, device="cpu")
