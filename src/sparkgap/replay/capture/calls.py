"""Make the calls that a step has put off, once its program is launched."""

import logging
import operator
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparkgap.core import trees
from sparkgap.engines.base import ReplayEngine
from sparkgap.replay.capture import effects
from sparkgap.replay.capture.effects import RESULTS, Column, Held, Later, Read


class Call(NamedTuple):
    owner: Any
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Later | Read | None

    def make(self) -> Any:
        return getattr(self.owner, self.name)(*self.args, **self.kwargs)


class Chosen(NamedTuple):
    """An argument that a mask selects. The program gives all rows, and they are picked when the call is made."""

    rows: Tensor
    flags: Tensor
    dim: int


def take_calls() -> list[Call]:
    pending = effects.queue()
    calls = [
        Call(owner, name, trees.walk(args, _unhold, _refill), trees.walk(kwargs, _unhold, _refill), result)
        for owner, name, args, kwargs, result in pending
    ]
    pending.clear()
    return calls


def _unhold(leaf: Any) -> Any:
    return trees.rebuilt(leaf.container, trees.walk(leaf.items, _unhold)) if type(leaf) is Held else leaf


def is_on_result(call: Call) -> bool:
    """Whether it is one of the operations of `Later` or `Read`."""
    return call.owner is operator or call.owner is torch or call.owner is effects.ON_READS


def keeps_or_shows(call: Call) -> bool:
    """Whether it only stores, prints or warns, so that its place among calls of other kinds does not matter."""
    owner = call.owner
    is_text = owner is print or owner is effects.warn_at or call.name == "print" or isinstance(owner, logging.Logger)
    return is_text or type(owner) in effects.GROWING or call.name in ("__setattr__", "__setitem__")


def make_all(
    calls: Sequence[Call],
    engine: ReplayEngine,
    on_host: Callable[[Call], bool],
    make: Callable[[Call, bool], Any],
    copies: dict[int, Tensor],
) -> None:
    """Make the calls in order. Those that `on_host` picks get host copies of their tensors, fetched together."""
    hosted = [is_on_result(call) or on_host(call) for call in calls]
    given = [(call.args, call.kwargs) for call, is_hosted in zip(calls, hosted, strict=True) if is_hosted]
    remote = [tensor for tensor in trees.tensors_in(given) if not tensor.is_cpu and id(tensor) not in copies]
    if remote:
        copies.update(zip(map(id, remote), engine.download(remote), strict=True))

    def host_value(leaf: Any) -> Any:
        return leaf.value if type(leaf) in RESULTS else copies.get(id(leaf), leaf)

    for call, is_hosted in zip(calls, hosted, strict=True):
        if is_hosted:
            args, kwargs = trees.walk((call.args, call.kwargs), host_value, _picked)
        else:
            args, kwargs = resolve((call.args, call.kwargs), engine)
        value = make(call._replace(args=args, kwargs=kwargs), is_hosted)
        if call.result is not None:
            call.result.value = value


def log_column(owner: Any, column: Column, vector: list[Tensor]) -> None:
    """Make the calls as they were written."""
    scalars: Any = torch.unbind_copy(*vector)  # type: ignore[func-returns-value,arg-type]
    entries = zip(column.notes, scalars, strict=True)
    for name, count in column.calls:
        notes, logged = zip(*islice(entries, count), strict=True)
        values = {key: scalar for (key, _), scalar in zip(notes, logged, strict=True)}
        getattr(owner, name)(*(values.popitem() if name == "log" else [values]), **notes[0][1])


def _picked(container: Any, items: trees.Items) -> Any:
    if type(container) is not Chosen:
        return trees.rebuilt(container, items)
    rows, flags, dim = items.values()
    return rows[(slice(None),) * dim + (flags,)]


def resolve(value: Any, engine: ReplayEngine) -> Any:
    """Put the results of the calls, on the device, and the chosen rows in the place of their stand-ins."""

    def device_value(leaf: Any) -> Any:
        if type(leaf) is Read:
            return leaf.value
        return trees.map_tensors(leaf.value, lambda t: t.to(engine.device)) if type(leaf) is Later else leaf

    def join(container: Any, items: trees.Items) -> Any:
        return (_picked if type(container) is Chosen else _refill)(container, items)

    return trees.walk(value, device_value, join)


def _refill(container: Any, items: trees.Items) -> Any:
    """Lists and dictionaries change in place, as the step may have stored them elsewhere too."""
    if not isinstance(container, dict | list):
        is_same = type(container) is tuple and all(map(operator.is_, container, items.values()))
        return container if is_same else trees.rebuilt(container, items)
    for key, item in items.items():
        if container[key] is not item:
            container[key] = item
    return container
