"""Fewer guards that notice the same changes. A deep model has thousands, and each lies apart in memory."""

from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any
from unittest import mock

from torch._dynamo.guards import GuardBuilder

from sparkgap.replay.capture.dynamo import IS_OLD, reasons

# A module's other dictionaries of hooks only have notes on the entries of these.
_hooks = attrgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_guard_dictionary = GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT


def one_for_all_hooks() -> AbstractContextManager[Any]:
    """A module without hooks gets one guard, in place of six."""
    if IS_OLD:
        return nullcontext()
    return mock.patch.object(GuardBuilder, "EMPTY_NN_MODULE_HOOKS_DICT", _guard_module)


def _guard_module(builder: Any, guard: Any) -> None:
    module, guarded = guard.originating_source.base, vars(builder).setdefault("modules_without_hooks", set())
    if not _has_no_hooks(builder.get(module)):
        _guard_dictionary(builder, guard)
    elif module not in guarded:
        guarded.add(module)
        check = [reasons.HOOKS_OF + module.name]
        builder.get_guard_manager_from_source(module).add_lambda_guard(_has_no_hooks, check, None)


def _has_no_hooks(module: Any) -> bool:
    return not any(_hooks(module))
