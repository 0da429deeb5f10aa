"""Guards that Dynamo leaves out. Without each, a value that changes between two steps would stay frozen."""

import copy
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, MethodDescriptorType, MethodType, ModuleType
from typing import Any
from unittest import mock

import torch
from torch._dynamo.exc import ObservedAttributeError
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.variables import ConstantVariable, UserDefinedClassVariable, UserDefinedObjectVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.dicts import ConstDictVariable
from torch._dynamo.variables.misc import SuperVariable

from sparkgap.replay.capture.dynamo import IS_OLD, object_of, rules

_OF_MODULES = inspect.getfile(torch.nn.Module)
"""It looks into a module's `__dict__` at each assignment, for entries that are always there."""
_GUARDS_CLASS_CONSTANTS = torch.__version__ >= "2.13"


@contextmanager
def guarding() -> Iterator[None]:
    stock_wrap, stock_get = VariableBuilder._wrap, ConstDictVariable.getitem_const_raise_exception_if_absent

    def wrap(builder: Any, value: Any) -> Any:
        if type(value) is MethodDescriptorType:  # Such as `torch.Tensor.relu`.
            builder.install_guards(GuardBuilder.ID_MATCH)
        return stock_wrap(builder, value)

    def get(table: Any, tx: Any, key: Any) -> Any:
        if table.source and key not in table:  # The step may catch the KeyError.
            table.install_dict_contains_guard(tx, [key])
        return stock_get(table, tx, key)

    with (
        rules.for_loads(_guard_load),
        rules.for_calls(_guard_call),
        mock.patch.object(VariableBuilder, "_wrap", wrap),
        mock.patch.object(ConstDictVariable, "getitem_const_raise_exception_if_absent", get),
    ):
        yield


def _guard_load(load: rules.Load) -> Any:
    tx, owner, name = load.tx, load.owner.realize(), load.name
    _guard_attribute(tx, owner, name)
    try:
        return load.proceed()
    except ObservedAttributeError:  # The step may catch it.
        if owner.source and not hasattr(object_of(owner), name):
            _install(tx, owner.source, name, lambda other: not hasattr(other, name))
        raise


def _guard_call(call: rules.Call) -> None:
    tx, function, args = call.tx, call.function, call.args
    if (function is getattr or function is hasattr) and len(args) > 1 and type(args[1].realize()) is ConstantVariable:
        _guard_attribute(tx, args[0].realize(), object_of(args[1]))
    elif function is vars and args:
        _guard_attribute(tx, args[0].realize(), "__dict__")
    elif function is os.getenv and args and type(args[0].realize()) is ConstantVariable:
        _guard_value(tx, os, f"the variable {args[0].value}", partial(os.getenv, args[0].value))
    elif isinstance(function, torch.nn.Module):
        _guard_attribute(tx, call.callee.realize(), "forward")


def _guard_attribute(tx: Any, variable: Any, name: str) -> None:
    owner = object_of(variable)
    if isinstance(variable, UserDefinedObjectVariable):
        if name == "__dict__" and variable.source and tx.f_code.co_filename != _OF_MODULES:
            names, kind = frozenset(vars(owner)), type(owner)
            _install(tx, variable.source, name, lambda other: type(other) is kind and vars(other).keys() == names)
        elif type(inspect.getattr_static(type(owner), name, None)) in (FunctionType, property):
            _guard_class(tx, type(owner), name)
    elif isinstance(variable, UserDefinedClassVariable):
        is_guarded = variable.source and _GUARDS_CLASS_CONSTANTS
        if not is_guarded and ConstantVariable.is_literal(inspect.getattr_static(owner, name, None)):
            _guard_class(tx, owner, name)
    elif isinstance(variable, SuperVariable) and variable.objvar is not None:
        _guard_inherited(tx, variable.typevar.as_python_constant(), variable.objvar, name)
    elif isinstance(owner, ModuleType | FunctionType) and name not in vars(owner) and not name.startswith("__"):
        _guard_value(tx, owner, f"{owner.__name__}.{name}", partial(vars(owner).__contains__, name))


def _guard_class(tx: Any, kind: type, name: str) -> None:
    _guard_value(tx, kind, f"{kind.__name__}.{name}", partial(getattr, kind, name, None))


def _guard_inherited(tx: Any, start: type, subject: Any, name: str) -> None:
    """Dynamo guards at most the base that has the method now, and not those before it."""
    kind: Any = object_of(subject) if issubclass(subject.python_type(), type) else subject.python_type()

    def read() -> Any:
        return getattr(super(start, kind), name, None)  # type: ignore[arg-type]

    if isinstance(kind, type) and issubclass(kind, start) and type(read()) in (FunctionType, MethodType, property):
        _guard_value(tx, kind, f"super({start.__name__}, {kind.__name__}).{name}", read)


def _guard_value(tx: Any, owner: Any, name: str, read: Callable[[], Any]) -> None:
    """`owner` is a class, a module or a function, which the guard may keep alive."""
    value = copy.deepcopy(read())
    _install(tx, GlobalStateSource(), name, lambda _: (now := read()) is value or now == value, id(owner))


def _install(tx: Any, source: Any, name: str, holds: Callable[[Any], bool], owner: int = 0) -> None:
    def add(builder: Any, guard: Any) -> None:
        text = f"{guard.name}.{name}" if guard.name else name
        builder.get_guard_manager(guard).add_lambda_guard(holds, [text], *(() if IS_OLD else (None,)))

    installed = vars(tx.output).setdefault("guards_of_sparkgap", set())
    if (source, owner, name) not in installed:
        installed.add((source, owner, name))
        install_guard(source.make_guard(add))
