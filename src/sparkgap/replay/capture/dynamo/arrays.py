"""Where Dynamo's treatment of NumPy's arrays and scalars differs from NumPy."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, fx
from torch._dynamo import utils
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.variables import NumpyVariable

from sparkgap.replay.capture.dynamo import count_writes, example, node_location, reasons, scalars


@contextmanager
def as_in_numpy() -> Iterator[None]:
    with _without_constant_arrays(), _giving_numpy_scalars(), scalars.as_numbers():
        yield


def refuse_unlike_numpy(graph: fx.Graph) -> None:
    """Dynamo computes NumPy's calls with torch. An element is then a view of its array, and some results differ."""
    for node in graph.nodes:
        name, result = getattr(node.target, "__name__", ""), example(node)
        if not scalars.is_numpy_call(node.target) or not isinstance(result, Tensor):
            continue
        is_element = name == "wrapped_getitem" and not result.dim()
        if (is_element and count_writes([node])) or name.endswith(("median", "percentile", "quantile")):
            raise reasons.of("NumPy", node_location(node))


def _without_constant_arrays() -> AbstractContextManager[Any]:
    """Where it does not trace NumPy, Dynamo takes an array for a constant, and does `array += 1` as it reads that."""

    def constant(variable: Any) -> Any:
        if isinstance(variable.value, np.ndarray | np.generic):
            raise NotImplementedError(f"{variable} is not a constant")
        return variable.value

    return mock.patch.object(NumpyVariable, "as_python_constant", constant)


def _giving_numpy_scalars() -> AbstractContextManager[Any]:
    """`np.exp(0.5)` would leave the step as an array, which `self.log` refuses."""
    stock = PyCodegen.load_import_from

    def load(codegen: Any, module: str, name: str) -> None:
        stock(codegen, *((__name__, to_numpy.__name__) if name == "to_numpy_helper" else (module, name)))

    return mock.patch.object(PyCodegen, "load_import_from", load)


@torch.compiler.disable
def to_numpy(value: Any) -> Any:
    """Dynamo's generated code calls this."""
    array = utils.to_numpy_helper(value)
    return array[()] if isinstance(array, np.ndarray) and not array.ndim else array
