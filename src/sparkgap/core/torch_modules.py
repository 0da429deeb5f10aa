"""Where torch treats a module on our devices otherwise than on the CPU, and the private names that correct it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from sparkgap.core.environment import shared
from sparkgap.core.torch_private import swap_contents, version

_set_versions = torch._C._autograd._unsafe_set_version_counter


@shared
@contextmanager
def as_on_cpu() -> Iterator[None]:
    stock = Module._apply

    def apply(module: Module, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        is_wrapped = getattr(fn, "func", None) is _converted  # A module hands it on to its children.
        return stock(module, fn if is_wrapped else partial(_converted, fn), *args, **kwargs)

    with (
        mock.patch.object(Module, "_apply", apply),
        # For an added device it would choose a mean of weights that fails on integers, such as batch norm's count.
        mock.patch("torch.optim.swa_utils._get_foreach_kernels_supported_devices", list),
    ):
        yield


def relocate(parameter: Tensor, data: Tensor, grad: Tensor | None) -> None:
    """Give a parameter the copies of its data and its gradient on another device. `data` gets what it had."""
    swap_contents(parameter, data.requires_grad_(parameter.requires_grad))
    parameter.grad = grad


def _converted(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """`Module.to` would put a new parameter in this one's place, which no optimizer trains and no module shares."""
    result = convert(tensor)
    is_move = isinstance(tensor, Parameter) and type(result) is Tensor and result.device.type != tensor.device.type
    if not is_move or tensor.is_meta or result.is_meta or torch._has_compatible_shallow_copy_type(tensor, result):
        return result
    relocate(tensor, result, None if tensor.grad is None else convert(tensor.grad))
    _set_versions((tensor,), (version(result),))  # A move changes no value that a backward pass needs.
    if tensor.requires_grad:
        result.grad = None  # It is now the tensor that an earlier forward pass has used.
        result.register_post_accumulate_grad_hook(partial(_hand_on_gradient, tensor))
    return tensor


def _hand_on_gradient(parameter: Tensor, former: Tensor) -> None:
    grad, former.grad = former.grad, None
    if grad is not None and parameter.requires_grad:
        parameter.backward(grad.to(parameter.device, parameter.dtype))
