"""Rules for the calls and the reads of attributes that Dynamo meets.

A rule returns the result, or None to leave the matter to the next rule, and in the end to Dynamo. It may change
what it hands on. The rule that was put in force last is asked first.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import UserFunctionVariable

from sparkgap.replay.capture.dynamo import object_of

_stock_call, _stock_load = InstructionTranslatorBase.call_function, InstructionTranslatorBase._load_attr
_for_calls: list[Callable[["Call"], Any]] = []
_for_loads: list[Callable[["Load"], Any]] = []


@dataclass
class Call:
    tx: Any
    callee: Any
    args: list[Any]
    kwargs: dict[str, Any]
    _rules: Iterator[Callable[["Call"], Any]] = field(default_factory=lambda: reversed(_for_calls))

    @property
    def function(self) -> Any:
        return object_of(self.callee)

    def proceed(self) -> Any:
        """The result by the remaining rules."""
        for rule in self._rules:
            if (result := rule(self)) is not None:
                return result
        _stock_call(self.tx, self.callee, self.args, self.kwargs)
        return self.tx.pop()


@dataclass
class Load:
    tx: Any
    owner: Any
    _attribute: Any
    _rules: Iterator[Callable[["Load"], Any]] = field(default_factory=lambda: reversed(_for_loads))

    @property
    def name(self) -> str:
        name: str = getattr(self._attribute, "argval", self._attribute)  # torch 2.9 passes the instruction.
        return name

    def proceed(self) -> Any:
        """The result by the remaining rules."""
        for rule in self._rules:
            if (result := rule(self)) is not None:
                return result
        self.tx.push(self.owner)
        _stock_load(self.tx, self._attribute)
        return self.tx.pop()


def for_calls(rule: Callable[[Call], Any]) -> AbstractContextManager[None]:
    return _in_force(rule, _for_calls, "call_function", _call)


def for_loads(rule: Callable[[Load], Any]) -> AbstractContextManager[None]:
    return _in_force(rule, _for_loads, "_load_attr", _load)


def inline(tx: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Have Dynamo read a call of one of our functions."""
    return UserFunctionVariable(function).call_function(tx, list(args), kwargs)


@contextmanager
def _in_force(rule: Any, rules: list[Any], method: str, patch: Any) -> Iterator[None]:
    rules.append(rule)
    try:
        with mock.patch.object(InstructionTranslatorBase, method, patch):
            yield
    finally:
        rules.pop()


def _call(tx: Any, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
    tx.push(Call(tx, callee, args, kwargs).proceed())


def _load(tx: Any, attribute: Any) -> None:
    tx.push(Load(tx, tx.pop(), attribute).proceed())
