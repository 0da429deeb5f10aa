"""Give autocast the CPU's choice of dtypes. torch_xla's lacks some operators, and casts others needlessly."""

import functools
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparkgap.core import torch_operators, trees
from sparkgap.core.torch_operators import Operator

_PRODUCTS = (
    *("scaled_dot_product_attention", "linalg_vecdot", "_native_multi_head_attention", "_addmm_activation"),
    *("_convolution.deprecated", "mkldnn_rnn_layer"),
)
"""Of the operators that torch_xla lacks, the CPU computes these in the lower precision, and the others in float32."""


def autocast_as_on_cpu(library: torch.library.Library) -> None:
    for name, kernel in _differences().items():
        library.impl(name, kernel, "AutocastXLA")
    library.impl("lstm.input", _lstm, "AutocastXLA")


@functools.cache
def _differences() -> dict[str, Any]:
    on_cpu, on_xla = (set(torch_operators.with_kernel(key)) for key in ("AutocastCPU", "AutocastXLA"))
    missing = {name: partial(_cast, torch_operators.named(name), name in _PRODUCTS) for name in on_cpu - on_xla}
    return missing | dict.fromkeys(on_xla - on_cpu, torch.library.fallthrough_kernel)


def _cast(operator: Operator, is_product: bool, /, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype("xla") if is_product else torch.float32

    def cast(x: Tensor) -> Tensor:
        return x.to(dtype) if not x.is_cpu and x.is_floating_point() and x.dtype != torch.float64 else x

    with torch.autocast("xla", enabled=False):
        args, kwargs = trees.map_tensors((args, kwargs), cast)
        return operator(*args, **kwargs)


def _lstm(x: Tensor, hidden: list[Tensor], *others: Any) -> tuple[Tensor, ...]:
    """Without a projection, the CPU runs each layer as one product, so the state too comes in the lower precision."""
    results = torch_operators.composite(torch.ops.aten.lstm.input)(x, hidden, *others)
    is_product = x.dtype == torch.float32 and x.numel() and hidden[0].shape == hidden[1].shape
    return tuple(each.to(torch.get_autocast_dtype("xla")) if is_product else each for each in results)
