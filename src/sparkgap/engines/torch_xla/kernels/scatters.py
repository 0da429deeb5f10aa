"""XLA's partitioner ends the process at a scatter whose indices have 64 bits, if the devices do not divide them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparkgap.core import torch_private, trees

_SCATTERS = ("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", "scatter_reduce.two")
_POSITION_OF_INDICES = {
    **dict.fromkeys((*_SCATTERS, "scatter_add", "index_add"), 2),
    **dict.fromkeys(("index_put_", "_index_put_impl_", "embedding_dense_backward"), 1),
}


def with_narrow_indices(library: torch.library.Library) -> None:
    for name, position in _POSITION_OF_INDICES.items():
        kernel = partial(_scatter, torch_private.kernel_in_force(name, "XLA"), position)
        library.impl(name, kernel, "XLA", with_keyset=True, allow_override=True)
    for name in ("index_copy", "index_fill.int_Scalar", "index_fill.int_Tensor"):  # These insist on 64 bits.
        kernel = partial(_put, torch_private.kernel_in_force(name, "XLA"), name == "index_copy")
        library.impl(name, kernel, "XLA", with_keyset=True, allow_override=True)


def _scatter(stock: Any, position: int, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    def narrow(index: Tensor) -> Tensor:
        return index.int() if index.dtype == torch.int64 and max(args[0].shape, default=0) < 2**31 else index

    return stock(keys, *args[:position], trees.map_tensors(args[position], narrow), *args[position + 1 :], **kwargs)


def _put(stock: Any, copies: bool, keys: Any, x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    if not (x.dim() and index.dim() and (source.dim() if copies else True)):
        return stock(keys, x, dim, index, source)
    values = source.to(x) if isinstance(source, Tensor) else torch.full((), source, dtype=x.dtype, device=x.device)
    return torch.ops.aten.index_put(x, [None] * (dim % x.dim()) + [index], values)
