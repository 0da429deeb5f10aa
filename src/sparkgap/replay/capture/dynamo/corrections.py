"""Numbers that change, which Dynamo would format or round otherwise than Python does."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import BuiltinVariable, ConstantVariable, SymNodeVariable

from sparkgap.replay.capture.dynamo import object_of


@contextmanager
def correcting() -> Iterator[None]:
    with _formatting_numbers(), _rounding_integers():
        yield


def _formatting_numbers() -> AbstractContextManager[Any]:
    """For a number that changes, Dynamo would apply an f-string's format to its text, or hand on the number itself."""
    stock = InstructionTranslatorBase._format_value

    def format_value(tx: Any, spec: Any, flags: int) -> None:
        number = tx.stack[-1]
        if isinstance(number, SymNodeVariable) and number.python_type() is float and not flags & 3:
            text = ConstantVariable.create(f"{{:{spec.as_python_constant()}}}")
            return tx.call_function(BuiltinVariable(str.format), [text, tx.pop()], {})
        if isinstance(number, SymNodeVariable):  # An integer is often part of a key, which has to be a constant.
            tx.stack[-1] = ConstantVariable.create(number.evaluate_expr())
        return stock(tx, spec, flags)

    return mock.patch.object(InstructionTranslatorBase, "_format_value", format_value)


def _rounding_integers() -> AbstractContextManager[Any]:
    """Dynamo would leave an integer that changes as it is in `round(step, -2)`."""
    stock = InstructionTranslatorBase.call_function

    def call(tx: Any, callee: Any, args: Any, kwargs: Any) -> None:
        is_rounded = object_of(callee) is round and len(args) + len(kwargs) == 2 and args
        if is_rounded and isinstance(args[0], SymNodeVariable) and args[0].python_type() is int:
            args = [ConstantVariable.create(args[0].evaluate_expr()), *args[1:]]
        return stock(tx, callee, args, kwargs)

    return mock.patch.object(InstructionTranslatorBase, "call_function", call)
