"""Texts and numbers that change, which Dynamo would format or compare otherwise than Python does."""

import inspect
import logging
import warnings
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import PurePath
from typing import Any
from unittest import mock

from torch._dynamo.exc import Unsupported
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstantVariable,
    ConstDictVariable,
    ListVariable,
    NumpyNdarrayVariable,
    SymNodeVariable,
    TensorVariable,
    TupleVariable,
)
from torch._dynamo.variables.misc import StringFormatVariable

from sparkgap.replay.capture.dynamo import object_of

_COPIES: dict[Any, str] = {
    TensorVariable: "clone",
    **dict.fromkeys((NumpyNdarrayVariable, ListVariable, ConstDictVariable), "copy"),
}


@contextmanager
def correcting() -> Iterator[None]:
    with _formatting_numbers(), _keeping_texts():
        yield


def _formatting_numbers() -> AbstractContextManager[Any]:
    """For a number that changes, Dynamo would apply an f-string's format to its text, or hand on the number itself."""
    stock = InstructionTranslatorBase._format_value

    def format_value(tx: Any, spec: Any, flags: int) -> None:
        number = tx.stack[-1]
        changes = isinstance(number, SymNodeVariable)
        if changes and not flags & 3 and (number.python_type() is float or any(map(_shows, tx.stack))):
            text = ConstantVariable.create(f"{{:{spec.as_python_constant()}}}")
            return tx.call_function(BuiltinVariable(str.format), [text, tx.pop()], {})
        if changes:  # An integer is often part of a key, which has to be a constant.
            tx.stack[-1] = ConstantVariable.create(number.evaluate_expr())
        return stock(tx, spec, flags)

    return mock.patch.object(InstructionTranslatorBase, "_format_value", format_value)


def _shows(callee: Any) -> bool:
    """Whether this prints, logs or warns. A look at a value that Dynamo has not used would guard it."""
    if callee.is_realized():
        function, owner, name = object_of(callee), *map(vars(callee.realize()).get, ("obj", "name"))
        owner = owner and object_of(owner)
    else:
        function, owner, name = callee.peek_value(), getattr(callee.peek_value(), "__self__", None), None
    names = (name, function.__name__ if inspect.isroutine(function) else None)
    return function is warnings.warn or "print" in names or isinstance(owner, logging.Logger)


def _keeping_texts() -> AbstractContextManager[Any]:
    """Dynamo formats a text after the graph, when what it shows may have changed. Until then it equals no other."""
    stock = StringFormatVariable.__init__

    def make(variable: Any, template: str, args: Any, kwargs: Any, **options: Any) -> None:
        stock(variable, template, list(map(_as_it_is, args)), {k: _as_it_is(v) for k, v in kwargs.items()}, **options)

    def refuse(*_: Any, **__: Any) -> None:
        raise Unsupported("a look at a text that changes")

    methods: dict[str, Any] = {
        "__init__": make,
        "python_type": lambda _: str,
        "hash_impl": refuse,
        "call_method": refuse,
    }
    return mock.patch.multiple(StringFormatVariable, create=True, **methods)


def _as_it_is(value: Any) -> Any:
    kind = type(value.realize())
    items = value.items.values() if kind is ConstDictVariable else value.items if kind is ListVariable else ()
    if not all(map(_is_fixed, items if kind in _COPIES else [value])):
        raise Unsupported("a text of an object that may change")
    return value.call_method(InstructionTranslator.current_tx(), _COPIES[kind], [], {}) if kind in _COPIES else value


def _is_fixed(value: Any) -> bool:
    if isinstance(value.realize(), TupleVariable):
        return all(map(_is_fixed, value.items))
    if isinstance(value.realize(), ConstantVariable | SymNodeVariable | StringFormatVariable):
        return True
    if isinstance(object_of(value), PurePath):
        return True
    return value.is_python_constant() and isinstance(value.as_python_constant(), Hashable)
