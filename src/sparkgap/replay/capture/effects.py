"""Calls that a recorded step puts off until its tensors have values.

Dynamo traces the `*_later` functions in place of the calls that a `Policy` names, so they keep to simple Python.
"""

import operator
from collections.abc import Callable, Sequence
from types import GeneratorType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from sparkgap.core.trees import tensors_in
from sparkgap.engines.base import Runtime

_pending: list[tuple[Any, ...]] = []


class Later:
    """What a call that was put off will return. It can be logged, appended or returned, but not computed with."""

    value: Any

    def _refuse(self, *_: Any) -> NoReturn:
        raise NotImplementedError("a result that comes later")

    __bool__ = __eq__ = __ne__ = __format__ = __repr__ = __iter__ = _refuse
    __hash__ = object.__hash__

    def __getitem__(self, key: Any) -> "Later":
        return call_later("getitem", operator, self, key)

    def __mul__(self, factor: float) -> "Later":
        return call_later("mul", operator, self, factor)

    __rmul__ = __mul__

    def detach(self) -> "Later":
        return self

    def mean(self) -> "Later":
        return call_later("mean", torch, self)


class Call(NamedTuple):
    owner: Any
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Later | None

    def make(self) -> Any:
        return getattr(self.owner, self.name)(*self.args, **self.kwargs)


def call_later(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> Later:
    """For a call that reads its arguments."""
    result = Later()
    _pending.append((owner, name, _snapshot(args), _snapshot(kwargs), result))
    return result


def tell_later(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> None:
    """For a call that reads its arguments, and returns nothing."""
    _pending.append((owner, name, _snapshot(args), _snapshot(kwargs), None))


def store_later(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> None:
    """For a call that keeps the very objects that it is given."""
    _pending.append((owner, name, args, kwargs, None))


def update_later(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> None:
    """For a call that changes the weights, after which the step must not read them."""
    _pending.append((owner, name, args, kwargs, None))


def measure_later(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> Later:
    """For a call that needs the very objects that it is given, and returns a value."""
    result = Later()
    listed = tuple(
        [list(arg) if isinstance(arg, GeneratorType) else arg for arg in args]
    )  # Dynamo cannot keep a generator.
    _pending.append((owner, name, listed, kwargs, result))
    return result


def _snapshot(value: Any) -> Any:
    """The value at this line, whatever the step or the optimizer does to its tensors afterwards."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if type(value) is dict:
        return {key: _snapshot(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_snapshot(item) for item in value])
    return value


def queue() -> list[tuple[Any, ...]]:
    return _pending


def take() -> list[Call]:
    calls = [Call(*entry) for entry in _pending]
    _pending.clear()
    return calls


def perform(
    calls: Sequence[Call], runtime: Runtime, on_host: Callable[[Call], bool], make: Callable[[Call, bool], Any]
) -> None:
    """Make the calls in order. Those that `on_host` picks get host copies of their tensors, fetched together."""
    hosted = [call.owner is operator or call.owner is torch or on_host(call) for call in calls]
    remote = [
        tensor
        for call, is_hosted in zip(calls, hosted, strict=True)
        for tensor in (tensors_in((call.args, call.kwargs)) if is_hosted else ())
        if not tensor.is_cpu
    ]
    copies = dict(zip(map(id, remote), runtime.download(remote), strict=True)) if remote else {}

    def host_value(leaf: Any) -> Any:
        return leaf.value if type(leaf) is Later else copies.get(id(leaf), leaf)

    has_results = False
    for call, is_hosted in zip(calls, hosted, strict=True):
        if is_hosted:
            call = call._replace(args=_replace(call.args, host_value), kwargs=_replace(call.kwargs, host_value))
        elif has_results:
            call = call._replace(args=resolve(call.args, runtime), kwargs=resolve(call.kwargs, runtime))
        value = make(call, is_hosted)
        if call.result is not None:
            call.result.value, has_results = value, True


def resolve(value: Any, runtime: Runtime) -> Any:
    """Put the results of the calls, on the device, in the place of their stand-ins."""

    def to_device(leaf: Any) -> Any:
        return leaf.to(runtime.device) if isinstance(leaf, Tensor) else leaf

    def device_value(leaf: Any) -> Any:
        if type(leaf) is not Later:
            return leaf
        result = leaf.value
        return {key: to_device(item) for key, item in result.items()} if type(result) is dict else to_device(result)

    return _replace(value, device_value)


def _replace(value: Any, function: Callable[[Any], Any]) -> Any:
    """Lists and dictionaries change in place, as the step may have stored them elsewhere too."""
    if isinstance(value, dict | list):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (new := _replace(item, function)) is not item:
                value[key] = new
        return value
    if isinstance(value, tuple):
        items = [_replace(item, function) for item in value]
        if all(map(operator.is_, items, value)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return function(value)
