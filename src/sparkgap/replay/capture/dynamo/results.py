"""Keep a step from looking at a `Later`. Asked for its type or an attribute, it would answer unlike the real result."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch._dynamo import polyfills
from torch._dynamo.variables import BuiltinVariable
from torch._dynamo.variables.torch import BaseTorchVariable

from sparkgap.core import locations
from sparkgap.replay.capture import effects
from sparkgap.replay.capture.dynamo import reasons, rules
from sparkgap.replay.capture.dynamo.settings import checking_comparisons, present_line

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
    stock_builtin = BuiltinVariable.call_function

    def builtin(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if variable.fn is not getattr:  # Dynamo loads each attribute with it.
            _check(tx, variable.fn, args)
        return stock_builtin(variable, tx, args, kwargs)

    with (
        rules.for_loads(_check_load),
        rules.for_calls(_check_call),
        mock.patch.object(BuiltinVariable, "call_function", builtin),
        checking_comparisons(_refuse_if_later),
    ):
        yield


def _check_load(load: rules.Load) -> None:
    if load.name not in _ATTRIBUTES and not _is_ours(load.tx):
        _refuse_if_later(load.owner)


def _check_call(call: rules.Call) -> None:
    callee = call.callee.realize()
    if call.function is effects.refuse:
        raise reasons.of(call.args[0].as_python_constant(), present_line())
    if isinstance(callee, BaseTorchVariable):
        _check(call.tx, None, call.args)
    elif type(callee).__module__ == BuiltinVariable.__module__:  # Some have classes of their own.
        _check(call.tx, callee.as_python_constant(), call.args)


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
        raise reasons.of("a result that comes later", present_line())
