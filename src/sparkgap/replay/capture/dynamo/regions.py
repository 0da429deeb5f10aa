"""Let a checkpointed region change an attribute that it restores, as each of Hugging Face's attention layers does.

Dynamo refuses changes there, since the backward pass would have to repeat them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch._dynamo.exc import Unsupported
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import ConstantVariable, UserDefinedObjectVariable
from torch._dynamo.variables.base import is_side_effect_safe
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable

from sparkgap.replay.capture.dynamo import reasons, rules


@contextmanager
def allowing_restored_attributes() -> Iterator[None]:
    stock = CheckpointHigherOrderVariable._call_function

    def call(checkpoint: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        with _watching(tx.output):
            return stock(checkpoint, tx, *args, **kwargs)

    with mock.patch.object(CheckpointHigherOrderVariable, "_call_function", call):
        yield


@contextmanager
def _watching(graph: Any) -> Iterator[None]:
    stock, outside = SideEffects.store_attr, graph.current_tracer
    before: dict[tuple[Any, str], Any] = {}
    after: dict[tuple[Any, str], Any] = {}

    def store(changes: Any, owner: Any, name: str, value: Any, *rest: Any, **options: Any) -> None:
        is_known = isinstance(owner, UserDefinedObjectVariable) and name in getattr(owner.value, "__dict__", ())
        if not is_known or graph.current_tracer.parent is not outside or is_side_effect_safe(owner.mutation_type):
            return stock(changes, owner, name, value, *rest, **options)
        if (owner, name) not in before:
            before[owner, name] = rules.inline(graph.current_tx, _read, owner, ConstantVariable.create(name))
        after[owner, name] = value
        with mock.patch.object(graph.current_tracer, "unsafe_allow_externally_visible_side_effects", True):
            return stock(changes, owner, name, value, *rest, **options)

    with mock.patch.object(SideEffects, "store_attr", store):
        yield
    if not all(_are_same(value.realize(), after[key].realize()) for key, value in before.items()):
        raise Unsupported(reasons.LASTING_CHANGE)


def _read(owner: Any, name: str) -> Any:
    return getattr(owner, name)


def _are_same(one: Any, other: Any) -> bool:
    are_constant = isinstance(one, ConstantVariable) and isinstance(other, ConstantVariable)
    return one is other or (are_constant and repr(one.value) == repr(other.value))
