"""The private names behind tracing a function into ATen's operators, and compiling the graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _python_dispatch

DispatchMode = _python_dispatch.TorchDispatchMode
outside_modes = _python_dispatch._disable_current_modes
without_autocast: Any = torch._C._DisableAutocast
copy_each: Callable[[list[Tensor], list[Tensor]], Any] = torch._foreach_copy_
"""One operator that copies many tensors."""
NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
"""What an operator raises if it cannot do without the values of its tensors."""


@contextmanager
def without_data() -> Iterator[None]:
    """New tensors have a device and a layout, but no memory. Operators take the forms that torch.compile gives them."""
    with (
        fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False),
        enable_python_dispatcher(),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


def has_data(tensor: Tensor) -> bool:
    return not isinstance(tensor, fake_tensor.FakeTensor)


def compile_graph(backend: str, module: fx.GraphModule, examples: Sequence[Tensor]) -> Callable[..., Sequence[Tensor]]:
    """Call a backend of `torch.compile` as Dynamo does. The result has no guards, and the examples are not changed."""
    context = torch._guards.TracingContext(fake_tensor.FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True))
    with torch._guards.tracing(context), torch.no_grad(), without_autocast():
        return torch._dynamo.lookup_backend(backend)(module, list(examples))
