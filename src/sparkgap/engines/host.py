"""The two ways out for an operator that a device gets wrong: compute it on the host, or refuse it in words."""

import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparkgap.core import locations, torch_operators, trees
from sparkgap.core.torch_operators import Operator

computed: Counter[str] = Counter()
"""How often this process has sent each operator to the host."""


def compute(operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """Give the CPU's result, or its error. Above autograd, gradients flow through the copies."""
    return compute_with(lambda tensors: [tensor.cpu() for tensor in tensors], Tensor.to, operator, args, kwargs)


def compute_with(
    download: Callable[[list[Tensor]], list[Tensor]],
    upload: Callable[[Tensor, Any], Tensor],
    operator: Operator,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """The same below autograd, where an engine has shorter ways for the copies."""
    tensors = trees.tensors_in((args, kwargs))
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), kwargs.get("device"))
    remote = [tensor for tensor in tensors if not tensor.is_cpu]
    copies = {id(tensor): tensor for tensor in tensors} | dict(zip(map(id, remote), download(remote), strict=True))
    on_host = trees.map_tensors((args, kwargs), lambda tensor: copies[id(tensor)])
    options = on_host[1] | ({"device": torch.device("cpu")} if "device" in kwargs else {})
    with autocast_as_on(device.type if device else "cpu"):
        result = operator(*on_host[0], **options)
    computed[operator.name()] += 1
    changed = {id(copies[id(tensor)]): tensor for tensor in torch_operators.written(operator, tuple(args), kwargs)}
    for tensor in changed.values():
        value = copies[id(tensor)]
        (tensor if tensor.shape == value.shape else tensor.resize_(value.shape)).copy_(value)
    return trees.map_tensors(result, lambda part: changed[id(part)] if id(part) in changed else upload(part, device))


def autocast_as_on(kind: str) -> torch.autocast:
    """Gives the host the present autocast of that type of device."""
    return torch.autocast("cpu", torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cache_enabled=False)


def without_numbers(operands: Sequence[Any]) -> list[Any]:
    """A number in a tensor's place reaches a kernel in Python as a number, but can be passed on only as a tensor."""
    first = next((each for each in operands if isinstance(each, Tensor)), None)
    return [
        torch.full((), each, dtype=torch.result_type(first, each), device="cpu")
        if first is not None and isinstance(each, int | float | complex)
        else each
        for each in operands
    ]


def refusal(operator: Operator, problem: str) -> str:
    """The text of an error, with the operator and the user's line."""
    line = locations.innermost((frame.f_code.co_filename, n) for frame, n in reversed(list(traceback.walk_stack(None))))
    return f"{operator.name()}{f' at {line}' if line else ''} {problem}"


def mixed_devices(on_host: Tensor) -> str:
    return (
        f"got a CPU tensor of shape {list(on_host.shape)} beside tensors on the XLA device. "
        "Make it with device=x.device, or register it as a buffer of the module."
    )
