"""Keep a step from looking at a `Later`. Asked for its type or an attribute, it would answer unlike the real result."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch._dynamo import polyfills
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import BuiltinVariable
from torch._dynamo.variables.torch import BaseTorchVariable
from torch._guards import TracingContext

from sparkgap.core import locations
from sparkgap.replay.capture import effects
from sparkgap.replay.capture.dynamo import reasons
from sparkgap.replay.capture.dynamo.settings import checking_comparisons, user_line, value_of

_ATTRIBUTES = ("detach", "mean", "item")
_FUNCTIONS = (
    *(dict, setattr, str.format, operator.getitem, operator.setitem, operator.is_, operator.is_not),
    *(operator.add, operator.sub, operator.mul, operator.truediv),
)
"""With those attributes, all that a step may apply to one."""


def is_later(variable: Any) -> bool:
    return variable.is_realized() and type(vars(variable).get("value")) is effects.Later


@contextmanager
def hiding() -> Iterator[None]:
    stock_load, stock_call = InstructionTranslatorBase._load_attr, InstructionTranslatorBase.call_function
    stock_builtin = BuiltinVariable.call_function

    def load(tx: Any, attribute: Any) -> None:
        if getattr(attribute, "argval", attribute) not in _ATTRIBUTES and not _is_ours(tx):
            _refuse_if_later(tx.stack[-1])
        return stock_load(tx, attribute)

    def call(tx: Any, callee: Any, args: Any, kwargs: Any) -> None:
        if value_of(callee) is effects.refuse:
            raise reasons.of(args[0].as_python_constant(), user_line(TracingContext.extract_stack()))
        if isinstance(callee.realize(), BaseTorchVariable):
            _check(tx, None, args)
        elif type(callee.realize()).__module__ == BuiltinVariable.__module__:  # Some have classes of their own.
            _check(tx, callee.as_python_constant(), args)
        return stock_call(tx, callee, args, kwargs)

    def builtin(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if variable.fn is not getattr:  # Dynamo loads each attribute with it.
            _check(tx, variable.fn, args)
        return stock_builtin(variable, tx, args, kwargs)

    with (
        mock.patch.object(InstructionTranslatorBase, "_load_attr", load),
        mock.patch.object(InstructionTranslatorBase, "call_function", call),
        mock.patch.object(BuiltinVariable, "call_function", builtin),
        checking_comparisons(_refuse_if_later),
    ):
        yield


def _is_ours(tx: Any) -> bool:
    """Dynamo's own Python for a builtin counts as its caller's."""
    file: str = tx.f_code.co_filename
    return _is_ours(tx.parent) if file.startswith(polyfills.__path__[0]) else file.startswith(locations.OURS)


def _check(tx: Any, function: Any, args: Any) -> None:
    if function not in _FUNCTIONS and not _is_ours(tx):
        for each in args:
            _refuse_if_later(each)


def _refuse_if_later(variable: Any) -> None:
    if is_later(variable):
        raise reasons.of("a result that comes later", user_line(TracingContext.extract_stack()))
