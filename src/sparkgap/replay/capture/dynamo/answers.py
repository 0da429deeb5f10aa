"""Questions that libraries ask amid a step, and at which Dynamo would break although the answer never changes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo.variables import BuiltinVariable, ConstantVariable, TensorVariable

from sparkgap.replay.capture import dynamo, masks
from sparkgap.replay.capture.dynamo import rules

_PLAIN_TYPES = (bool, int, float, str, torch.Tensor)
_TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter)


@contextmanager
def answering() -> Iterator[None]:
    with rules.for_calls(_about_a_type), rules.for_loads(_module_of_class), _about_constants():
        yield


def _about_a_type(call: rules.Call) -> Any:
    """torchaudio's spectrograms ask `torch.jit.isinstance`."""
    function, args = call.function, call.args
    if function is torch.jit.isinstance and len(args) == 2 and _is_among(args[1], _PLAIN_TYPES):
        call.callee = BuiltinVariable(isinstance)
    elif (function is hasattr or function is getattr) and _names_a_method(*args[:2]):
        if function is hasattr:
            return ConstantVariable.create(True)
        call.args = args[:2]
    return None


def _module_of_class(load: rules.Load) -> Any:
    """peft asks for that of a weight's class."""
    is_asked = load.name == "__module__" and _is_among(load.owner, _TENSOR_TYPES)
    return ConstantVariable.create(dynamo.object_of(load.owner).__module__) if is_asked else None


def _names_a_method(owner: Any, name: Any) -> bool:
    """As in `hasattr(x, "item")`. torch 2.9 says that a tensor has none."""
    is_named = isinstance(owner.realize(), TensorVariable) and name.is_python_constant()
    return is_named and callable(getattr(torch.Tensor, name.as_python_constant(), None))


def _is_among(variable: Any, choices: Any) -> bool:
    return any(dynamo.object_of(variable) is each for each in choices)


def _about_constants() -> AbstractContextManager[Any]:
    """As in MONAI's `torch.arange(2, x.dim()).tolist()`."""
    stock = TensorVariable.call_method

    def call(variable: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        is_read = name in ("item", "tolist") and not args and not kwargs
        value = constant(variable.as_proxy().node, tx.output.graph) if is_read else None
        if value is None or (name == "item" and value.numel() != 1):
            return stock(variable, tx, name, args, kwargs)
        return ConstantVariable.create(getattr(value, name)())

    return mock.patch.object(TensorVariable, "call_method", call)


def constant(node: fx.Node, present: fx.Graph) -> torch.Tensor | None:
    """An inner graph may have written to a tensor of an outer one, and hidden Python may read anything."""
    if node.graph is not present or any(map(dynamo.is_opaque, present.nodes)):
        return None
    value = masks.evaluate(node, dynamo.example, is_wary=True)
    return value if value is not None and value.dtype == dynamo.example(node).dtype else None
