"""Where Dynamo's look-up of a key in a dictionary or a set would guard too much, or miss an equal key."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum
from typing import Any
from unittest import mock

from torch._dynamo.exc import Unsupported
from torch._dynamo.variables import ConstantVariable, NumpyNdarrayVariable, SetVariable, UserDefinedObjectVariable
from torch._dynamo.variables.dicts import ConstDictVariable
from torch._dynamo.variables.functions import SkipFunctionVariable
from torch._dynamo.variables.lists import TupleVariable
from torch._dynamo.variables.misc import StringFormatVariable

from sparkgap.replay.capture.dynamo import guard_type, is_unseen_list


@contextmanager
def looking_up() -> Iterator[None]:
    stock_look = ConstDictVariable.realize_key_vt

    def look(table: Any, key: Any) -> None:
        if not _holds_unseen_list(table, key):
            stock_look(table, key)

    with mock.patch.object(ConstDictVariable, "realize_key_vt", look), ExitStack() as stack:
        for kind in (ConstDictVariable, SetVariable):
            if "__contains__" in vars(kind):  # Under torch 2.9, a set is a kind of dictionary.
                stack.enter_context(mock.patch.object(kind, "__contains__", _careful(kind.__contains__)))
        # torch 2.13 has none for a function in C, and `torch.set_default_device` has each call looked up among such.
        stack.enter_context(mock.patch.object(SkipFunctionVariable, "hash_impl", _hash_of_function, create=True))
        yield


def _hash_of_function(function: Any, _: Any) -> tuple[int, bool]:
    """The flag keeps the number within Dynamo."""
    return hash(function.value), True


def _careful(stock: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    def contains(table: Any, key: Any) -> bool:
        if _holds_unseen_list(table, key) or stock(table, key):
            return True
        keys = [each.vt for each in table.items]
        if any(map(_is_known_by_identity, [key, *keys])) or not _values([key]).isdisjoint(_values(keys)):
            raise Unsupported("a key that Dynamo cannot compare")
        if isinstance(table, ConstDictVariable) and table.source and type(key.realize()) is not ConstantVariable:
            table.install_dict_keys_match_guard()  # torch 2.9 would not notice that the key has come.
        return False

    return contains


def _holds_unseen_list(table: Any, key: Any) -> bool:
    is_plain = isinstance(table, ConstDictVariable) and type(key.realize()) is ConstantVariable
    item = table.maybe_getitem_const(key) if is_plain else None
    if item is None or not is_unseen_list(item):
        return False
    guard_type(item)
    return True


def _values(keys: list[Any]) -> set[Any]:
    """Dynamo can take a named tuple, or a member of an enumeration, for another key than its plain value."""
    values = [each.as_python_constant() for each in keys if each.is_python_constant()]
    return {each for each in values if isinstance(each, Hashable)}


def _is_known_by_identity(key: Any) -> bool:
    """Whether Python compares a key by its value, and Dynamo may not."""
    if isinstance(key, TupleVariable):
        return any(map(_is_known_by_identity, key.items))
    if type(key.realize()) is UserDefinedObjectVariable:
        return key.python_type().__eq__ is not object.__eq__ and not issubclass(key.python_type(), Enum)
    return isinstance(key, NumpyNdarrayVariable | StringFormatVariable)
