"""Python objects whose state Dynamo would lose track of. It is corrected, or else made to break there."""

import inspect
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

from torch._dynamo.exc import Unsupported
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import AttrSource, DictGetItemSource, GlobalSource
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstantVariable,
    SetVariable,
    UserDefinedClassVariable,
    UserDefinedObjectVariable,
)
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.lists import DequeVariable
from torch._dynamo.variables.misc import RandomVariable

from sparkgap.replay.capture.dynamo import rules


@contextmanager
def keeping_track() -> Iterator[None]:
    with (
        _bounding_deques(),
        _stopping_at_generators(),
        _stopping_at_hidden_changes(),
        _shrinking_sets(),
        _finding_globals(),
        _reading_iterators_once(),
    ):
        yield


def _finding_globals() -> AbstractContextManager[Any]:
    """Until torch 2.14, Dynamo looks a function's globals up by their `__name__`, which may be another module's."""
    stock = InliningInstructionTranslator.get_globals_source_and_value

    def find(tx: Any, name: str) -> Any:
        scope = tx.f_globals
        if getattr(sys.modules.get(scope.get("__name__")), "__dict__", None) is scope:
            return stock(tx, name)
        source = GlobalSource(tx.output.install_global_by_id("___unnamed_scope", scope))
        return scope, VariableBuilder(tx, source)(scope), DictGetItemSource(source, name)

    return mock.patch.object(InliningInstructionTranslator, "get_globals_source_and_value", find)


def _reading_iterators_once() -> AbstractContextManager[Any]:
    """Older versions use up the iterator from which a named tuple is made, as by `_replace`, and leave that empty."""
    stock = BuiltinVariable.call_method

    def call(builtin: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if builtin.fn is tuple and name == "__new__" and len(args) == 2:
            args = [args[0], builtin.call_function(tx, args[1:], {})]
        return stock(builtin, tx, name, args, kwargs)

    return mock.patch.object(BuiltinVariable, "call_method", call)


@contextmanager
def _bounding_deques() -> Iterator[None]:
    """Dynamo forgets the `maxlen` of a deque from outside. It can write back only one without, which does no harm."""
    stock_track, stock_write = SideEffects.track_mutable, SideEffects.codegen_update_mutated

    def track(changes: Any, value: Any, variable: Any, *args: Any, **options: Any) -> Any:
        if type(value) is deque and variable.source:
            install_guard(AttrSource(variable.source, "maxlen").make_guard(GuardBuilder.CONSTANT_MATCH))
            variable.maxlen = ConstantVariable.create(value.maxlen)
        return stock_track(changes, value, variable, *args, **options)

    def write(changes: Any, *args: Any, **options: Any) -> None:
        for variable in changes.id_to_variable.values():
            if type(variable) is DequeVariable and variable.source:
                variable.maxlen = ConstantVariable.create(None)
        stock_write(changes, *args, **options)

    with (
        mock.patch.object(SideEffects, "track_mutable", track),
        mock.patch.object(SideEffects, "codegen_update_mutated", write),
    ):
        yield


def _shrinking_sets() -> AbstractContextManager[Any]:
    """After `members -= others`, torch 2.13 would not write the set back."""
    stock: Any = getattr(SetVariable, "nb_inplace_subtract_impl", None)

    def subtract(members: Any, *args: Any) -> Any:
        members.should_reconstruct_all = True
        return stock(members, *args)

    return mock.patch.object(SetVariable, "nb_inplace_subtract_impl", subtract, create=True)


def _stopping_at_generators() -> AbstractContextManager[Any]:
    """Dynamo would draw from a copy of a `random.Random`, and so get the same numbers at each step."""
    stock = RandomVariable.call_method

    def call(variable: Any, tx: Any, name: str, *rest: Any) -> Any:
        if variable.source:
            raise Unsupported(f"Random.{name}")
        return stock(variable, tx, name, *rest)

    return mock.patch.object(RandomVariable, "call_method", call)


@contextmanager
def _stopping_at_hidden_changes() -> Iterator[None]:
    stock_store = SideEffects.store_attr
    of_classes: set[str] = set()

    def store(changes: Any, owner: Any, name: str, *rest: Any, **options: Any) -> Any:
        if isinstance(owner, UserDefinedClassVariable):
            of_classes.add(name)
        elif isinstance(owner, UserDefinedObjectVariable) and _is_property(owner.value, name):
            raise Unsupported("a property's setter")  # torch 2.9 would call it only after the graph.
        return stock_store(changes, owner, name, *rest, **options)

    def check(load: rules.Load) -> None:
        if load.name in of_classes and isinstance(load.owner, UserDefinedObjectVariable):
            raise Unsupported("an attribute that its class has just been given")
        if load.name in ("move_to_end", "popitem") and load.owner.source:  # Dynamo would lose the order of the keys.
            raise Unsupported(f"trace method `{load.name}`")

    with mock.patch.object(SideEffects, "store_attr", store), rules.for_loads(check):
        yield


def _is_property(owner: Any, name: str) -> bool:
    return isinstance(inspect.getattr_static(type(owner), name, None), property)
