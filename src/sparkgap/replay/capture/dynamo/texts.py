"""Put off a text that shows a tensor, which Dynamo would format before the tensor has its value. Warnings wait too."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch import Tensor
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.misc import StringFormatVariable

from sparkgap.core import locations
from sparkgap.replay.capture import effects
from sparkgap.replay.capture.dynamo import reads, results, rules
from sparkgap.replay.capture.dynamo.settings import handling


@contextmanager
def putting_off() -> Iterator[None]:
    stock_create, stock_build = StringFormatVariable.create, InstructionTranslatorBase.BUILD_STRING

    def create(template: str, args: Any, kwargs: Any) -> Any:
        tx = InstructionTranslator.current_tx().output.current_tx
        if not _waits_for_device(tx, [*args, *kwargs.values()]):
            return stock_create(template, args, kwargs)
        return reads.text(tx, template, args, kwargs)

    def build(tx: Any, instruction: Any) -> None:
        if not any(map(reads.is_read, tx.stack[len(tx.stack) - instruction.arg :])):
            return stock_build(tx, instruction)
        tx.push(reads.text(tx, "{}" * instruction.arg, tx.popn(instruction.arg), {}))

    with (
        mock.patch.object(StringFormatVariable, "create", create),
        handling("BUILD_STRING", build),
        rules.for_calls(_warning),
    ):
        yield


def _warning(call: rules.Call) -> Any:
    if call.function is not warnings.warn:
        return None
    stack = ConstantVariable.create(_stack(call.tx))
    return rules.inline(call.tx, effects.warn_later, stack, *call.args, **call.kwargs)


def _waits_for_device(tx: Any, values: list[Any]) -> bool:
    """Dynamo keeps the attributes that the step has given an object apart from it."""
    found: dict[int, Any] = {}
    stores = tx.output.side_effects.store_attr_mutations

    def note(variable: Any) -> None:
        if id(variable) not in found:
            found[id(variable)] = variable
            VariableTracker.visit(note, list(stores.get(variable, {}).values()))

    VariableTracker.visit(note, values)
    return any(reads.is_read(each) or results.is_later(each) or _is_tensor(each) for each in found.values())


def _is_tensor(variable: Any) -> bool:
    return type(variable) is TensorVariable if variable.is_realized() else issubclass(variable.peek_type(), Tensor)


def _stack(tx: Any) -> tuple[tuple[str, int, str], ...]:
    """The file, line and module of each of the step's frames, from the innermost."""
    file = tx.f_code.co_filename
    own = () if file.startswith(locations.OURS) else ((file, tx.lineno, tx.f_globals.get("__name__", "")),)
    return (*own, *(_stack(tx.parent) if getattr(tx, "parent", None) else ()))
