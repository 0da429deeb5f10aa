"""Floats that Dynamo cannot foresee, such as a draw of `np.random.beta`. The host's part of a whole step computes them.

The step can compute with one, which becomes an input of its program, but cannot branch on it.
"""

import math
import random
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor
from torch._dynamo.variables import (
    ConstantVariable,
    LambdaVariable,
    NumpyNdarrayVariable,
    SymNodeVariable,
    TensorVariable,
)

from sparkgap.replay.capture import nodes
from sparkgap.replay.capture.dynamo import answers, example, is_pythons_draw, reasons, rules
from sparkgap.replay.capture.dynamo.handlers import may_catch
from sparkgap.replay.capture.dynamo.settings import present_line
from sparkgap.report.record import Unreplayable

_DRAWS = (
    *((random.random, 0), (random.uniform, 2), (random.betavariate, 2), (random.gauss, 2)),
    *((np.random.rand, 0), (np.random.randn, 0), (np.random.random, 0)),
    *((np.random.uniform, 2), (np.random.normal, 2), (np.random.beta, 2)),
)
"""Each with the most arguments for which it gives one float."""
_OF_MATH = (math.log, math.log10, math.log1p, math.expm1)


@contextmanager
def computing_on_host() -> Iterator[None]:
    causes: dict[str, Unreplayable] = {}

    def unknown(tx: Any, sign: str, function: Any, args: Any) -> Any:
        operands = tuple(each.as_proxy() for each in args)
        proxy = tx.output.create_proxy("call_function", nodes.number(function), operands, {})
        tx.output.create_proxy("call_function", nodes.keep, (proxy,), {})
        symbols = tx.output.shape_env
        with symbols.ignore_fresh_unbacked_symbols():
            number = symbols.create_unbacked_symfloat()
        causes[str(number)] = reasons.of(sign, present_line())
        return SymNodeVariable.create(tx, proxy, number)

    def item(load: rules.Load) -> Any:
        if load.name != "item" or not _is_float_on_host(load.tx, load.owner):
            return None
        return LambdaVariable(lambda: unknown(load.tx, "Tensor.item()", Tensor.item, [load.owner]))

    def number(call: rules.Call) -> Any:
        tx, function, args = call.tx, call.function, call.args
        if function is float and len(args) == 1 and _is_float_on_host(tx, args[0]):
            return unknown(tx, "Tensor.item()", Tensor.item, args)
        sign = None if call.kwargs else _sign_of(function, args)
        if sign and _is_in_the_open(tx):
            return unknown(tx, sign, function, args)
        if causes and is_pythons_draw(function):
            # Dynamo would make this draw ahead of the graph, and so ahead of the earlier ones.
            raise reasons.of("RandomState", present_line())
        return None

    try:
        with rules.for_loads(item), rules.for_calls(number):
            yield
    except Exception as error:
        named = [name for name in re.findall(r"\w+", str(error).split("from user code")[0]) if name in causes]
        if named:
            raise causes[named[0]].fresh() from None
        raise


def _sign_of(function: Any, args: Any) -> str | None:
    """The text by which `reasons` knows a call that gives such a float."""
    is_draw = any(function is each and len(args) <= most for each, most in _DRAWS)
    if not is_draw and not any(function is each for each in _OF_MATH):
        return None
    operands = [each.realize() for each in args]
    if not all(isinstance(a, ConstantVariable | SymNodeVariable) and a.python_type() in (int, float) for a in operands):
        return None
    if is_draw:
        return "RandomState"
    return "a logarithm that changes" if any(isinstance(each, SymNodeVariable) for each in operands) else None


def _is_float_on_host(tx: Any, variable: Any) -> bool:
    if type(variable.realize()) not in (TensorVariable, NumpyNdarrayVariable):
        return False
    node = variable.as_proxy().node
    value = example(node)
    is_number = value.is_cpu and value.is_floating_point() and str(value.numel()) == "1"
    return is_number and _is_in_the_open(tx) and answers.constant(node, tx.output.graph) is None


def _is_in_the_open(tx: Any) -> bool:
    """A checkpointed region runs on the device alone, and an error on the host passes by the step's handlers."""
    return tx.output.is_root_tracer() and not may_catch(tx)
