"""Note the calls that a captured step puts off until its tensors have values. `calls.py` makes them.

Dynamo traces the `*_later` functions in place of the calls that a `Policy` names, so they keep to simple Python.
"""

import math
import operator
import sys
import warnings
from collections import deque
from collections.abc import Sequence
from types import GeneratorType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from sparkgap.core import trees

GROWING = (list, deque)
"""A step can append to these without a look at them."""
LATER_REMEDY = "A replayed step can log it, return it or append it; for a loss, use torch's own functions."
COLUMN = "a column of scalars"
_OPERATORS = ("add", "sub", "mul", "truediv", "pow", "neg", "iadd", "isub", "imul", "itruediv")
ARITHMETIC: dict[str, Any] = {
    **{name: getattr(operator, name) for name in _OPERATORS},
    **{each.__name__: each for each in (float, int, round, abs, min, max)},
    **{name: getattr(math, name) for name in ("exp", "log", "log2", "log10", "sqrt")},
}
"""What a step can do with a number that it has read from a tensor."""
ON_COPIES = ("item", "tolist", "cpu", "numpy", "detach", "clone")
"""The methods that it can call on a tensor that it has copied to the host."""
ON_READS = SimpleNamespace(format=str.format, **ARITHMETIC, **{name: operator.methodcaller(name) for name in ON_COPIES})
_pending: list[tuple[Any, ...]] = []
_columns: list[tuple[Any, list[Tensor]]] = []


def refuse(use: str) -> NoReturn:
    """This stops a capture, whatever errors the step catches."""
    raise NotImplementedError(use)


class Later:
    """What a call that was put off will return. It can be logged, appended or returned, but not meet a tensor."""

    value: Any

    def _refuse(self, *_: Any) -> NoReturn:
        refuse("a result that comes later")

    __bool__ = __eq__ = __ne__ = __format__ = __repr__ = __iter__ = _refuse
    __hash__ = object.__hash__

    def __getitem__(self, key: Any) -> "Later":
        return call_later("getitem", operator, self, key)

    def __mul__(self, other: Any) -> "Later":
        return _compute_later("mul", self, other)

    def __add__(self, other: Any) -> "Later":
        return _compute_later("add", self, other)

    def __sub__(self, other: Any) -> "Later":
        return _compute_later("sub", self, other)

    def __rsub__(self, other: Any) -> "Later":
        return _compute_later("sub", other, self)

    def __truediv__(self, other: Any) -> "Later":
        return _compute_later("truediv", self, other)

    __rmul__, __radd__ = __mul__, __add__

    def detach(self) -> "Later":
        return self

    def mean(self) -> "Later":
        return call_later("mean", torch, self)

    def item(self) -> "Later":
        return call_later("item", ON_READS, self)


class Read:
    """What a read of a tensor will give, or arithmetic on that. Unlike a `Later`, it stays on the host."""

    value: Any


RESULTS = (Later, Read)


def call_later(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> Later:
    """For a call that reads its arguments."""
    result = Later()
    _pending.append((owner, name, _snapshot(args), _snapshot(kwargs), result))
    return result


def _compute_later(name: str, left: Any, right: Any) -> Later:
    if not isinstance(left, (Later, int, float)) or not isinstance(right, (Later, int, float)):
        refuse("a result that comes later")
    return call_later(name, operator, left, right)


def tell_later(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> None:
    """For a call that reads its arguments, and returns nothing."""
    _pending.append((owner, name, _snapshot(args), _snapshot(kwargs), None))


def store_later(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> None:
    """For a call that keeps the very objects that it is given."""
    _pending.append((owner, name, args, kwargs, None))


def extend_later(name: str, owner: Any, items: Any, /) -> None:
    """For `extend` with a container or an iterator that the step may go on to use."""
    _pending.append((owner, name, (list(items),), {}, None))


def update_later(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> None:
    """For a call that changes the weights, after which the step must not read them."""
    _pending.append((owner, name, args, kwargs, None))


def measure_later(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> Later:
    """For a call that needs the very objects that it is given, and returns a value."""
    result = Later()
    # Dynamo cannot keep a generator.
    listed = tuple([list(arg) if isinstance(arg, GeneratorType) else arg for arg in args])
    _pending.append((owner, name, listed, kwargs, result))
    return result


def read_later(name: str, first: Any, *others: Any) -> Read:
    """For one of `ARITHMETIC` or `ON_COPIES`."""
    result = Read()
    _pending.append((ON_READS, name, (_copy(first) if isinstance(first, Tensor) else first, *others), {}, result))
    return result


def format_later(template: str, /, *args: Any, **kwargs: Any) -> Read:
    for leaf in trees.leaves((args, kwargs)):
        if isinstance(leaf, Tensor) and leaf.requires_grad and leaf.dim():  # Its text names its place in the graph.
            refuse(".numpy()")
    result = Read()
    _pending.append((ON_READS, "format", (template, *_snapshot(args)), _snapshot(kwargs), result))
    return result


def print_later(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> None:
    for leaf in trees.leaves(args):
        if isinstance(leaf, Tensor) and leaf.requires_grad:
            refuse("builtin operator `print`")
    _pending.append((owner, name, _snapshot(args), kwargs, None))


def warn_later(stack: Sequence[tuple[str, int, str]], message: Any, category: Any = None, stacklevel: int = 1) -> None:
    _pending.append(
        (warn_at, "__call__", (message, category, *stack[min(max(stacklevel, 1), len(stack)) - 1]), {}, None)
    )


def warn_at(message: Any, category: Any, file: str, line: int, module: str) -> None:
    shown = vars(sys.modules[module]).setdefault("__warningregistry__", {}) if module in sys.modules else None
    warnings.warn_explicit(message, category or UserWarning, file, line, module, shown)


def assign_later(name: str, owner: Any, value: Read) -> None:
    """The owner's own `__setattr__` has run."""
    _pending.append((object, "__setattr__", (owner, name, value), {}, None))


class Column:
    """Logged scalars that travel as one vector. As a program's result, each would cost more than logging it does."""

    def __init__(self) -> None:
        self.notes: list[tuple[str, dict[str, Any]]] = []
        """The name and the options of each."""
        self.calls: list[tuple[str, int]] = []
        """The method of each call, and how many of them it has logged."""
        self.scalars: list[Tensor] = []


def log_later(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> None:
    """For `log` and `log_dict`.

    Consecutive calls on scalars become one with the name `COLUMN`, of a `Column` and the vector in a list.
    """
    values = []
    if name == "log" and len(args) == 2:
        values = [args]
    elif name == "log_dict" and len(args) == 1 and type(args[0]) is dict:
        values = list(args[0].items())
    is_plain = all([isinstance(option, (str, int, type(None))) for option in kwargs.values()])  # noqa: C419
    if not values or not is_plain or not all([_is_device_scalar(pair[1]) for pair in values]):  # noqa: C419
        return tell_later(name, owner, *args, **kwargs)
    if not _columns or _pending[-1][1] != COLUMN or _pending[-1][0] is not owner:
        _columns.append((Column(), []))
        _pending.append((owner, COLUMN, _columns[-1], {}, None))
    column = _columns[-1][0]
    column.calls.append((name, len(values)))
    for key, scalar in values:
        column.notes.append((key, kwargs))
        column.scalars.append(scalar.detach().clone())
    return None


def _is_device_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu and value.dim() == 0 and value.dtype == torch.float32


def stack_columns() -> None:
    """Call this at the end of a step. It keeps away from the other calls, since Dynamo guards what it looks at."""
    while _columns:
        column, vector = _columns.pop()
        vector.append(torch.stack(column.scalars))
        column.scalars = []


class Held:
    """What a container held. Dynamo cannot copy every kind, so that happens after the step."""

    def __init__(self, container: Any, items: trees.Items) -> None:
        self.container, self.items = container, items


def _snapshot(value: Any) -> Any:
    """The value at this line, whatever the step or the optimizer does to it afterwards."""
    return trees.walk(value, _copy, _hold, _is_array)


def _is_array(value: Any) -> bool:
    """To Dynamo, NumPy's scalars are arrays too."""
    return isinstance(value, np.ndarray)


def _copy(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach().clone()
    if _is_array(leaf):
        return leaf.copy()
    if not isinstance(leaf, (str, int, float, type(None), Later)) and not callable(leaf):
        for attribute in getattr(leaf, "__dict__", {}).values():
            if isinstance(attribute, Tensor):
                refuse("an object that holds tensors")
    return leaf


def _hold(container: Any, items: trees.Items) -> Any:
    return trees.rebuilt(container, items) if type(container) in (dict, list, tuple) else Held(container, items)


def queue() -> list[tuple[Any, ...]]:
    return _pending
