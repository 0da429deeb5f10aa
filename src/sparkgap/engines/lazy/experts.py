"""The two operators of a mixture of experts, in shapes that do not depend on how the rows are routed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparkgap.core import torch_operators, torch_private
from sparkgap.engines import host

_COUNTS = (torch.int32, torch.int64)
_FACTORS = (torch.float32, torch.bfloat16, torch.float16)


def route_on_device(library: torch.library.Library, key: str, is_own: Callable[[Tensor], bool]) -> None:
    """`key` is the device's key for autograd, and `is_own` tells its tensors from Dynamo's stand-ins."""
    for name, kernel in (("histc", _histogram), ("_grouped_mm", partial(_grouped, is_own))):
        stock = torch_private.kernel_in_force(name, key)
        library.impl(name, partial(kernel, stock), key, with_keyset=True, allow_override=True)


def grouped_product(rows: Tensor, weights: Tensor, offs: Tensor) -> Tensor:
    """Multiply each group of rows by its own matrix. `offs` has the groups' ends, and later rows give zeros.

    A tile holds as many rows as the mean group. Each group has one, and larger groups share a supply of spare ones.
    So any routing takes less than twice the arithmetic of an even one, and copies the matrices at most once.
    """
    count, groups, device = len(rows), len(weights), rows.device
    height = max(1, -(-count // groups))
    ends = offs.long().clamp(0, count)
    starts = torch.cat([ends.new_zeros(1), ends[:-1]])
    spares = torch.arange(max(0, count - 1) // height, device=device)
    needs = (ends - starts - 1).clamp(min=0) // height
    needs_so_far = needs.cumsum(0)
    owners = (spares[:, None] >= needs_so_far).sum(1).clamp(max=groups - 1)
    firsts = starts[owners] + (spares - (needs_so_far - needs)[owners] + 1) * height
    places = torch.cat([starts, firsts])[:, None] + torch.arange(height, device=device)
    # What a tile lacks is read from one more row, of zeros, and written to one more row, which is dropped.
    places = places.masked_fill(places >= torch.cat([ends, ends[owners]])[:, None], count).flatten()
    padded = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
    tiles = padded.index_select(0, places).view(groups + len(spares), height, rows.shape[1])
    with torch.autocast(device.type, enabled=False):  # It leaves torch's own operator alone.
        products = [tiles[:groups].bmm(weights), tiles[groups:].bmm(weights.index_select(0, owners))]
        result = rows.new_zeros(count + 1, weights.shape[2]).index_add(0, places, torch.cat(products).flatten(0, 1))
    return result[:count].clone()


def _grouped(is_own: Callable[[Tensor], bool], stock: Any, keys: Any, *args: Any) -> Tensor:
    if _has_groups_of_rows(*args):
        return grouped_product(*args[:3])
    # torch's own kernel ends the process under torch_xla.
    return host.compute(torch_operators.named("_grouped_mm"), *args) if is_own(args[0]) else stock(keys, *args)


def _has_groups_of_rows(rows: Tensor, weights: Tensor, offs: Any = None, bias: Any = None, dtype: Any = None) -> bool:
    if rows.dim() != 2 or weights.dim() != 3 or not weights.numel() or offs is None or bias is not None:
        return False
    return (
        (*offs.shape, rows.shape[1]) == weights.shape[:2]
        and offs.dtype == torch.int32
        and rows.dtype == weights.dtype == (dtype or rows.dtype) in _FACTORS
        and rows.device == weights.device == offs.device
    )


def _histogram(stock: Any, keys: Any, values: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> Tensor:
    """The CPU takes no integers. CUDA does, so libraries convert them to floats for the CPU alone."""
    if values.dtype not in _COUNTS:
        return stock(keys, values, bins, low, high)
    if not (type(low) is type(high) is int and -(2**31) < low < high < 2**31 and 0 < bins < 2**31):
        return torch.histc(values.double(), bins, low, high).to(values.dtype)
    flat = values.flatten().long()
    chosen = ((flat.clamp(low, high) - low) * bins // (high - low)).clamp(max=bins - 1)
    return values.new_zeros(bins).index_add(0, chosen, ((low <= flat) & (flat <= high)).to(values.dtype))
