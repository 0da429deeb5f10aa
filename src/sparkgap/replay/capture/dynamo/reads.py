"""Put off a read such as `loss.item()` until the step has run, where the step only hands the value on.

Dynamo holds a `_Read` in the value's place. It has the value's type, takes part in arithmetic, and refuses all else.
"""

import operator
import re
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstantVariable,
    ConstDictVariable,
    LambdaVariable,
    SymNodeVariable,
    TensorVariable,
    UserDefinedObjectVariable,
)
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.misc import CellVariable, PythonModuleVariable, StringFormatVariable
from torch._dynamo.variables.torch import BaseTorchVariable

from sparkgap.replay.capture import effects
from sparkgap.replay.capture.dynamo import answers, example, reasons, rules, scalars, stand_ins
from sparkgap.replay.capture.dynamo.handlers import may_catch
from sparkgap.replay.capture.dynamo.rules import inline
from sparkgap.replay.capture.dynamo.settings import checking_comparisons, present_line
from sparkgap.report.record import Unreplayable

_METHODS = ("item", "tolist", "cpu")
_WITH_TENSORS = tuple(getattr(operator, i + name) for name in ("add", "sub", "mul", "truediv") for i in ("", "i"))
_BLIND: tuple[Any, ...] = (isinstance, callable, type, setattr, operator.is_, operator.is_not, str.format)
"""These do not look at a value, or not yet."""
_WITH_ATTRIBUTES = (UserDefinedObjectVariable, PythonModuleVariable, CellVariable)
_TABLES = (dict, defaultdict, OrderedDict, Counter)


class _Read(VariableTracker):
    def __init__(self, later: Any, kind: type, cause: Unreplayable, like: Tensor | None = None, **options: Any) -> None:
        """`like` is the stand-in of the tensor that this is a copy of."""
        super().__init__(**options)
        self.later, self.kind, self.cause, self.like = later, kind, cause, like
        self.on_device: Any = None
        """The same number as a 0-d tensor, where that is known."""

    def python_type(self) -> type:
        return self.kind

    def reconstruct(self, codegen: Any) -> None:
        if self.like is not None and self.like.requires_grad:
            self.refuse()
        codegen(self.later)

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise self.cause.fresh()


# These stand for Python's protocols, under names that change with torch's version. Some have a default answer.
for _name in filter(re.compile(r"\w+_impl|(sq|mp|call)_\w+|var_getattr|unpack_var_sequence").fullmatch, dir(_Read)):
    setattr(_Read, _name, _Read.refuse)


def put_off_stores() -> None:
    """Call this at the end of a step. What is to hold a value that was read gets it once there is one."""


def is_read(variable: Any) -> bool:
    return type(variable) is _Read


def refuse_if_read(variable: Any) -> None:
    if is_read(variable):
        variable.refuse()


def text(tx: Any, template: str, args: Sequence[Any], kwargs: dict[str, Any]) -> VariableTracker:
    """What `template.format` will give."""
    cause = next((each.cause for each in args if is_read(each)), reasons.of("Tensor.item()", present_line()))
    if may_catch(tx):
        raise cause.fresh()
    return _Read(inline(tx, effects.format_later, ConstantVariable.create(template), *args, **kwargs), str, cause)


@contextmanager
def putting_off() -> Iterator[None]:
    stock_builtin = BuiltinVariable.call_function

    def builtin(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        result = _computed(tx, variable.fn, args, kwargs)
        return stock_builtin(variable, tx, args, kwargs) if result is None else result

    with (
        rules.for_loads(_load),
        rules.for_calls(_call),
        mock.patch.object(BuiltinVariable, "call_function", builtin),
        checking_comparisons(refuse_if_read),
    ):
        yield


def _load(load: rules.Load) -> Any:
    tx, owner, name = load.tx, load.owner, load.name
    if type(owner) is _Read and owner.kind is Tensor and name == "is_cpu":
        return ConstantVariable.create(True)
    if _tensor_of(owner, name) is None:
        return None
    return LambdaVariable(lambda *args, **kwargs: _method(tx, owner, name, args, kwargs))


def _call(call: rules.Call) -> Any:
    tx, function, args = call.tx, call.function, call.args
    if function is put_off_stores:
        return _store_later(tx)
    if (function is float or function is int) and len(args) == 1 and _tensor_of(args[0], "item") is not None:
        call.args = [_method(tx, args[0], "item", (), {})]
    is_builtin = isinstance(call.callee.realize(), BaseTorchVariable | BuiltinVariable)
    return _computed(tx, function, call.args, call.kwargs) if is_builtin else None


def _tensor_of(owner: Any, name: str) -> Tensor | None:
    """The stand-in of a tensor whose method `name` can be put off. A truth value is for a branch, which cannot."""
    if type(owner) is _Read:
        tensor = owner.like if name in (effects.ON_COPIES if owner.kind is Tensor else ("item", "tolist")) else None
    elif name in _METHODS and type(owner := owner.realize()) is TensorVariable and owner.device.type != "cpu":
        node = owner.as_proxy().node
        tensor = example(node) if name == "cpu" or answers.constant(node, node.graph) is None else None
    else:
        return None
    if tensor is None or tensor.is_complex() or (name == "numpy" and tensor.requires_grad):
        return None
    is_number = name == "item" or (name == "tolist" and not tensor.dim())
    return None if is_number and (tensor.dtype == torch.bool or str(tensor.numel()) != "1") else tensor


def _method(tx: Any, owner: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> _Read:
    tensor = _tensor_of(owner, name)
    assert tensor is not None
    cause = reasons.of(".numpy()" if name in ("cpu", "tolist") else "Tensor.item()", present_line())
    if args or kwargs:
        raise cause
    if type(owner) is _Read and name != "item":
        cause = owner.cause
    operand = owner.later if type(owner) is _Read else owner
    later = inline(tx, effects.read_later, ConstantVariable.create(name), operand)
    if name in ("cpu", "detach", "clone"):
        return _Read(later, Tensor, cause, tensor.detach() if name == "detach" else tensor)
    if name == "numpy":
        return _Read(later, np.ndarray, cause, tensor)
    if name == "tolist" and tensor.dim():
        return _Read(later, list, cause)
    number = _Read(later, float if tensor.is_floating_point() else int, cause)
    number.on_device = None if type(owner) is _Read else inline(tx, stand_ins.number_in, owner)
    return number


def _computed(tx: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """None if the call needs no value that is read."""
    read = next((each for each in (*args, *kwargs.values()) if type(each) is _Read), None)
    if read is None or any(function is each for each in _BLIND):
        return None
    operands = [each.realize() for each in args]
    if not kwargs and read.on_device is not None and function in _WITH_TENSORS and len(operands) == 2:
        other = operands[operands[0] is read]
        if type(other) is TensorVariable and other.device == read.on_device.device and not other.dtype.is_complex:
            return scalars.beside_tensor(tx, function, [read.on_device if a is read else a for a in operands], other)
    is_plain = all(
        isinstance(each, _Read | ConstantVariable | SymNodeVariable | StringFormatVariable) for each in operands
    )
    kinds: list[Any] = [each.python_type() for each in operands] if is_plain else [object]
    name = next((name for name, each in effects.ARITHMETIC.items() if each is function), None)
    joins_texts = set(kinds) == {str} and name in ("add", "iadd")
    if kwargs or not name or not (joins_texts or set(kinds) <= {int, float}) or may_catch(tx):
        read.refuse()
    # With these, the values decide the type.
    if (function in (min, max) and len(set(kinds)) > 1) or (function is operator.pow and float not in kinds):
        read.refuse()
    values = [each.later if type(each) is _Read else each for each in operands]
    later = inline(tx, effects.read_later, ConstantVariable.create(name), *values)
    result = _Read(later, type(function(*(kind(2) for kind in kinds))), read.cause)
    result.on_device = read.on_device and _on_device(tx, function, read, [a for a in operands if a is not read])
    return result


def _on_device(tx: Any, function: Any, read: _Read, others: list[Any]) -> Any:
    """For `float(loss)` and `max(count.item(), 1)`, which the device computes as Python does."""
    if function is read.kind:
        return read.on_device
    is_bound = read.kind is int and len(others) == 1 and type(others[0]) is ConstantVariable
    return read.on_device.call_method(tx, "clamp_min", others, {}) if function is max and is_bound else None


def _store_later(tx: Any) -> Any:
    changes = tx.output.side_effects
    for owner, stores in list(changes.store_attr_mutations.items()):
        is_lasting = isinstance(owner, _WITH_ATTRIBUTES) and owner.source is not None
        for name in [name for name, value in stores.items() if type(value) is _Read] if is_lasting else ():
            inline(tx, effects.assign_later, ConstantVariable.create(name), owner, stores.pop(name))
    for owner in [each for each in changes.id_to_variable.values() if each.source and changes.is_modified(each)]:
        table = vars(owner).get("_base_vt") or owner
        if isinstance(table, ConstDictVariable) and owner.python_type() in _TABLES:
            for key in [key for key, value in table.items.items() if type(value) is _Read]:
                inline(tx, effects.store_later, ConstantVariable.create("__setitem__"), owner, key.vt, table.items[key])
                table.items[key] = table.original_items.get(key.vt, ConstantVariable.create(None))
    return ConstantVariable.create(None)
