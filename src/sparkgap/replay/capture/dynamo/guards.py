"""Fewer guards that notice the same changes. A deep model has thousands, and each lies apart in memory."""

from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any
from unittest import mock

from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import TypeSource
from torch._guards import Guard

from sparkgap.replay.capture.dynamo import IS_OLD, reasons

# A module's other dictionaries of hooks only have notes on the entries of these.
_hooks = attrgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_guard_dictionary = GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT
_stock_manager = GuardBuilder.get_guard_manager_from_source


def fewer_guards() -> AbstractContextManager[Any]:
    if IS_OLD:
        return nullcontext()
    return mock.patch.multiple(
        GuardBuilder, EMPTY_NN_MODULE_HOOKS_DICT=_guard_module, get_guard_manager_from_source=_manager
    )


def _manager(builder: Any, source: Any) -> Any:
    """Objects of one class share the guards on what is read through it, as by `super()`."""
    if type(source) is not TypeSource:
        return _stock_manager(builder, source)
    firsts = vars(builder).setdefault("first_of_each_class", {})
    first = firsts.setdefault(id(builder.get(source)), source)
    if first != source:
        for each in (first, source):
            builder.TYPE_MATCH(Guard(each.base, GuardBuilder.TYPE_MATCH))
    return _stock_manager(builder, first)


def _guard_module(builder: Any, guard: Any) -> None:
    """A module without hooks gets one guard, in place of six."""
    module, guarded = guard.originating_source.base, vars(builder).setdefault("modules_without_hooks", set())
    if not _has_no_hooks(builder.get(module)):
        _guard_dictionary(builder, guard)
    elif module not in guarded:
        guarded.add(module)
        check = [reasons.HOOKS_OF + module.name]
        builder.get_guard_manager_from_source(module).add_lambda_guard(_has_no_hooks, check, None)


def _has_no_hooks(module: Any) -> bool:
    return not any(_hooks(module))
