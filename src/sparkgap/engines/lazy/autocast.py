"""Give autocast on a device the CPU's choice of dtypes. torch_xla's own differs, and an added device has none."""

import functools
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparkgap.core import torch_operators, trees
from sparkgap.core.torch_operators import Operator

_PRODUCTS = (
    *("mm", "bmm", "addmm", "addbmm", "baddbmm", "matmul", "linear", "linalg_vecdot", "_addmm_activation", "prelu"),
    *("conv", "_convolution", "scaled_dot_product_attention", "_native_multi_head_attention", "mkldnn_rnn_layer"),
)
"""The CPU computes the operators whose names begin so in the lower precision."""
_JOINS = ("cat", "stack", "index_copy")
"""It computes these in the widest dtype that they are given, and all others that it casts in float32."""


def autocast_as_on_cpu(library: torch.library.Library, key: str, device_type: str, lstm: Any = None) -> None:
    """`lstm` is the engine's own, if it has one."""
    for name, kernel in _differences(key, device_type).items():
        library.impl(name, kernel, key)
    library.impl(
        "lstm.input", partial(_lstm, lstm or torch_operators.composite(torch.ops.aten.lstm.input), device_type), key
    )


@functools.cache
def _differences(key: str, device_type: str) -> dict[str, Any]:
    on_cpu, on_device = (set(torch_operators.with_kernel(each)) for each in ("AutocastCPU", key))
    missing = {name: partial(_cast, device_type, torch_operators.named(name), name) for name in on_cpu - on_device}
    return missing | dict.fromkeys(on_device - on_cpu, torch.library.fallthrough_kernel)


def _cast(device_type: str, operator: Operator, name: str, /, *args: Any, **kwargs: Any) -> Any:
    def is_cast(x: Tensor) -> bool:
        return not x.is_cpu and x.is_floating_point() and x.dtype != torch.float64

    is_narrow = name.startswith(_PRODUCTS) or (
        name in _JOINS and all(x.dtype != torch.float32 for x in filter(is_cast, trees.tensors_in(args)))
    )
    dtype = torch.get_autocast_dtype(device_type) if is_narrow else torch.float32
    with torch.autocast(device_type, enabled=False):
        args, kwargs = trees.map_tensors((args, kwargs), lambda x: x.to(dtype) if is_cast(x) else x)
        return operator(*args, **kwargs)


def _lstm(kernel: Any, device_type: str, x: Tensor, hidden: list[Tensor], *others: Any) -> tuple[Tensor, ...]:
    """Without a projection, the CPU runs each layer as one product, so the state too comes in the lower precision."""
    results = kernel(x, hidden, *others)
    is_product = x.dtype == torch.float32 and x.numel() and hidden[0].shape == hidden[1].shape
    return tuple(each.to(torch.get_autocast_dtype(device_type)) if is_product else each for each in results)
