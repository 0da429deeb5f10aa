"""NumPy's scalars, which Dynamo takes for 0-d tensors. To torch they are numbers, and so have no say in a dtype."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, fx
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.utils import numpy_attr_wrapper
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstantVariable,
    NumpyNdarrayVariable,
    NumpyVariable,
    SymNodeVariable,
    TensorVariable,
)
from torch._dynamo.variables.builder import wrap_fx_proxy_cls
from torch._ops import HigherOrderOperator

from sparkgap.core.trees import leaves, walk
from sparkgap.replay.capture.dynamo import answers, example

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_IN_PLACE = {getattr(operator, f"i{name}"): getattr(operator, name) for name in _ARITHMETIC}
_OPERATORS = {*_IN_PLACE, *_IN_PLACE.values(), *(getattr(operator, n) for n in ("lt", "le", "gt", "ge", "eq", "ne"))}
_WIDE = {int: torch.int64, float: torch.float64}
_KEEP_DTYPE = (torch.tensor, torch.as_tensor, torch.asarray, torch.from_numpy)


@contextmanager
def as_numbers() -> Iterator[None]:
    stock_builtin, stock_numpy = BuiltinVariable.call_function, NumpyVariable.call_function
    stock_create = OutputGraph.create_proxy

    def builtin(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if (variable.fn is int or variable.fn is float) and len(args) == 1 and _is_array(args[0]):
            number = _constant(args[0].as_proxy(), tx.output.graph)
            args = args if number is None else [ConstantVariable.create(number)]
        elif variable.fn is operator.getitem and _is_array(args[0]) and args[0].ndim == 1 and _is_count(args[1]):
            return _element(tx, *args)
        elif variable.fn in _OPERATORS and any(map(_is_array, args)):
            other, array = sorted(args, key=_is_array)
            if type(other.realize()) is not TensorVariable:
                args = _among_arrays(tx, args, divides=variable.fn is operator.truediv)
            elif _is_changing_scalar(tx, array):
                return beside_tensor(tx, variable.fn, args, other)
        return stock_builtin(variable, tx, args, kwargs)

    def numpy(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        is_elementwise = not kwargs and (isinstance(variable.value, np.ufunc) or variable.value is np.clip)
        return stock_numpy(variable, tx, _among_arrays(tx, args) if is_elementwise else args, kwargs)

    def create(graph: Any, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **options: Any) -> Any:
        def as_number(leaf: Any) -> Any:
            is_subject = (kind == "call_method" or target is operator.setitem) and leaf is args[0]
            number = None if is_subject or not _is_numpys(leaf) else _constant(leaf, graph.graph)
            return leaf if number is None else number

        takes_arrays = is_numpy_call(target) or target in _KEEP_DTYPE or isinstance(target, HigherOrderOperator)
        if not takes_arrays and any(map(_is_numpys, leaves((args, kwargs)))):
            args, kwargs = walk((args, kwargs), as_number)
        return stock_create(graph, kind, target, args, kwargs, *rest, **options)

    with (
        mock.patch.object(BuiltinVariable, "call_function", builtin),
        mock.patch.object(NumpyVariable, "call_function", numpy),
        mock.patch.object(OutputGraph, "create_proxy", create),
    ):
        yield


def is_numpy_call(target: Any) -> bool:
    return getattr(target, "__name__", "").startswith("wrapped_") or target is numpy_attr_wrapper


def _is_numpys(leaf: Any) -> bool:
    return isinstance(leaf, fx.Proxy) and is_numpy_call(leaf.node.target)


def _is_array(variable: Any) -> bool:
    return type(variable.realize()) is NumpyNdarrayVariable


def _is_count(variable: Any) -> bool:
    return isinstance(variable, SymNodeVariable) and variable.python_type() is int


def _element(tx: Any, array: Any, index: Any) -> Any:
    """As in `schedule[step]`."""
    proxy = tx.output.create_proxy("call_function", torch.select_copy, (array.as_proxy(), 0, index.as_proxy()), {})
    return NumpyNdarrayVariable.create(tx, proxy)


def _constant(proxy: fx.Proxy, graph: fx.Graph) -> Any:
    """The number, if this is a scalar that never changes."""
    value = example(proxy.node)
    known = answers.constant(proxy.node, graph) if isinstance(value, Tensor) and not value.dim() else None
    return None if known is None else known.item()


def _is_changing_scalar(tx: Any, array: Any) -> bool:
    return not array.ndim and not array.dtype.is_complex and _constant(array.as_proxy(), tx.output.graph) is None


def beside_tensor(tx: Any, function: Any, args: Any, tensor: Any) -> Any:
    """Apply an operator to `tensor` and to a 0-d one that stands for a number."""
    number = args[args[0] is tensor]
    kind = float if number.dtype.is_floating_point else bool if number.dtype == torch.bool else int
    dtype = torch.result_type(example(tensor.as_proxy().node), 1.0 if "truediv" in function.__name__ else kind(1))
    operand = _cast(tx, number, torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype)
    if function in _IN_PLACE and args[0] is number:
        function = _IN_PLACE[function]
    result: Any = BuiltinVariable(function).call_function(tx, [operand if a is number else a for a in args], {})
    return _cast(tx, result, dtype) if dtype.is_floating_point and result.dtype not in (dtype, torch.bool) else result


def _among_arrays(tx: Any, args: Any, divides: bool = False) -> Any:
    """Dynamo would compile for each value of a number that changes, and divide integers in `float32`."""
    dtypes = {each.dtype for each in args if _is_array(each)}
    if divides and not any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes):
        args, dtypes = [_cast(tx, a, torch.float64, NumpyNdarrayVariable) if _is_array(a) else a for a in args], set()
    if not dtypes <= set(_WIDE.values()):  # Such an array would keep its dtype beside a number.
        return args
    return [_as_array(tx, each) if isinstance(each, SymNodeVariable) else each for each in args]


def _as_array(tx: Any, number: Any) -> Any:
    if number.python_type() not in _WIDE:
        return number
    options = {"dtype": _WIDE[number.python_type()], "device": "cpu"}
    proxy = tx.output.create_proxy("call_function", torch.scalar_tensor, (number.as_proxy(),), options)
    return NumpyNdarrayVariable.create(tx, proxy)


def _cast(tx: Any, variable: Any, dtype: torch.dtype, kind: Any = TensorVariable) -> Any:
    return wrap_fx_proxy_cls(kind, tx, tx.output.create_proxy("call_method", "to", (variable.as_proxy(), dtype), {}))
