"""Calls at which Dynamo would break, err or compile anew for each value, although it can follow another spelling."""

import math
import operator
from collections.abc import Sized
from contextlib import AbstractContextManager
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch._dynamo.exc import Unsupported
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstantVariable,
    ListVariable,
    NumpyNdarrayVariable,
    SymNodeVariable,
    TensorVariable,
    UserDefinedObjectVariable,
)
from torch.utils.data import DataLoader, Dataset

from sparkgap.core import locations
from sparkgap.replay.capture.dynamo import object_of, rules


def respelling() -> AbstractContextManager[None]:
    return rules.for_calls(_respelled)


def _respelled(call: rules.Call) -> Any:
    function = call.function
    respell = next((respell for known, respell in _RULES if known is function), None)
    return respell(call.tx, call.args, call.kwargs) if respell and call.args else None


def _round(tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo would leave an integer that changes as it is in `round(step, -2)`."""
    if len(args) + len(kwargs) != 2 or not isinstance(args[0], SymNodeVariable) or args[0].python_type() is not int:
        return None
    number = ConstantVariable.create(args[0].evaluate_expr())
    return BuiltinVariable(round).call_function(tx, [number, *args[1:]], kwargs)


def _power(tx: Any, args: Any, kwargs: Any) -> Any:
    return BuiltinVariable(operator.pow).call_function(tx, list(args), {}) if len(args) == 2 and not kwargs else None


def _exponential(tx: Any, args: Any, kwargs: Any) -> Any:
    """For a number that changes, as in a schedule."""
    changes = isinstance(args[0], SymNodeVariable)
    return _power(tx, [ConstantVariable.create(math.e), *args], kwargs) if changes else None


def _variable(tx: Any, args: Any, kwargs: Any) -> Any:
    flags = [*args[1:], *kwargs.values()]
    is_plain = kwargs.keys() <= {"requires_grad"} and len(flags) < 2 and all(object_of(f) is False for f in flags)
    return args[0].call_method(tx, "detach", [], {}) if is_plain and type(args[0].realize()) is TensorVariable else None


def _length(tx: Any, args: Any, kwargs: Any) -> Any:
    if len(args) > 1 or kwargs:
        return None
    if type(data := args[0].realize()) is ListVariable:
        # Dynamo would first ask whether the items are constants, and so guard each string.
        return ConstantVariable.create(len(data.items))
    return _length_of_data(data)


def _length_of_data(data: Any) -> Any:
    """Dynamo reads no `__len__` of torch's loaders and datasets. The guard calls it at each step."""
    if data.source is None or not _has_torchs_length(value := object_of(data)):
        return None
    if not isinstance(getattr(value, "dataset", value), Sized) or not len(value):  # type: ignore[arg-type]
        return None
    install_guard(data.source.make_guard(GuardBuilder.SEQUENCE_LENGTH))
    return ConstantVariable.create(len(value))  # type: ignore[arg-type]


def _has_torchs_length(value: Any) -> bool:
    method = getattr(type(value), "__len__", None)
    return isinstance(value, DataLoader | Dataset) and getattr(method, "__module__", "").startswith("torch.")


def _is_tensor(tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo would say so of NumPy's arrays too."""
    return ConstantVariable.create(False) if isinstance(args[0], NumpyNdarrayVariable) else None


def _is_instance(tx: Any, args: Any, kwargs: Any) -> None:
    """Dynamo cannot tell NumPy's scalars from 0-d arrays."""
    if len(args) == 2 and _is_scalar(args[0]) and not tx.f_code.co_filename.startswith(locations.OURS):
        array, kinds = torch.empty((), dtype=args[0].dtype, device="cpu").numpy(), args[1].as_python_constant()
        if isinstance(array, kinds) != isinstance(array[()], kinds):
            raise Unsupported("NumPy")


def _text(tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo would keep the first text of a dataclass."""
    kind: Any = args[0].python_type() if isinstance(args[0], UserDefinedObjectVariable) else object
    if not is_dataclass(kind) or (kind.__str__, kind.__format__) != (object.__str__, object.__format__):
        return None
    return BuiltinVariable(str.format).call_function(tx, [ConstantVariable.create("{}"), args[0]], {})


def _is_scalar(variable: Any) -> bool:
    kind = type(variable.realize()) if variable.is_realized() or isinstance(variable.peek_value(), np.generic) else None
    return kind is NumpyNdarrayVariable and not variable.ndim


_RULES = (
    (isinstance, _is_instance),
    (torch.is_tensor, _is_tensor),
    (str, _text),
    (round, _round),
    (pow, _power),
    (math.exp, _exponential),
    (torch.autograd.Variable, _variable),
    (len, _length),
)
