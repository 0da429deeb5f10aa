"""The operations of a selection that has kept all its rows. `chosen` has a flag for each, and they lie along `dim`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from sparkgap.replay.capture import nodes

Formula = Callable[[Tensor], Tensor]


def flags(mask: Tensor, device: torch.device) -> Tensor:
    return mask.flatten().to(device, copy=True)


def select(tensor: Tensor, index: tuple[Any, ...], dim: int, last: int) -> Tensor:
    """`index` has a whole slice for each dimension of the mask. In its result they are those from `dim` to `last`."""
    return tensor[index].flatten(dim, last).clone()


def places(mask: Tensor, is_tuple: bool) -> Any:
    """What `nonzero` gives if all is chosen."""
    grids = torch.meshgrid([torch.arange(size, device=mask.device) for size in mask.shape], indexing="ij")
    columns = tuple(grid.flatten() for grid in grids)
    return columns if is_tuple else torch.stack(columns, 1)


def merged(tensor: Tensor, index: tuple[Any, ...], dim: int, last: int, chosen: Tensor, value: Tensor) -> Tensor:
    """What `tensor[index]` is to hold after an assignment to the chosen rows."""
    old = tensor[index]
    rows = old.flatten(dim, last)
    return torch.where(_along(chosen, dim, rows), value, rows).reshape(old.shape)


def filled(tensor: Tensor, chosen: Tensor, dim: int, value: float) -> Tensor:
    return tensor.masked_fill(~_along(chosen, dim, tensor), value)


def gated(tensor: Tensor, chosen: Tensor) -> Tensor:
    """An operand for all rows, which gets no gradient if none is chosen. It may then be NaN, as their mean is."""
    return torch.where(chosen.any(), tensor, tensor.detach())


def dividing(formula: Formula) -> Callable[[Tensor, Tensor], Tensor]:
    def divided(tensor: Tensor, chosen: Tensor) -> Tensor:
        """A narrow dtype could not hold the count."""
        dtype = tensor.dtype if tensor.is_floating_point() else torch.get_default_dtype()
        return (tensor.to(_wide(dtype)) / formula(chosen.sum().to(_wide(dtype)))).to(dtype)

    return divided


def extreme(tensor: Tensor, chosen: Tensor, dim: int, is_largest: bool) -> Tensor:
    nodes.require(chosen.any(), "max()" if is_largest else "min()", "got a mask that chooses nothing.", RuntimeError)
    if tensor.is_floating_point():
        last: float = -math.inf if is_largest else math.inf
    else:
        last = torch.iinfo(tensor.dtype).min if is_largest else torch.iinfo(tensor.dtype).max
    candidates = filled(tensor, chosen, dim, last)
    return candidates.max() if is_largest else candidates.min()


def mean(tensor: Tensor, chosen: Tensor, dim: int, dims: Any = None, keepdim: bool = False) -> Tensor:
    total = filled(tensor, chosen, dim, 0).sum(dims, keepdim, dtype=_wide(tensor.dtype))
    return (total / (chosen.sum() * (tensor.numel() // max(1, len(chosen) * total.numel())))).to(tensor.dtype)


def spread(tensor: Tensor, chosen: Tensor, dim: int, correction: float, is_root: bool) -> Tensor:
    """The variance of all chosen elements, or its root."""
    wide = filled(tensor, chosen, dim, 0).to(_wide(tensor.dtype))
    deviations = filled(wide - mean(wide, chosen, dim), chosen, dim, 0)
    freedom = ((chosen.sum() * (tensor.numel() // max(1, len(chosen)))).to(wide.dtype) - correction).clamp(min=0)
    # The norm has a gradient of 0 where all elements are equal, as `std` has.
    result = torch.linalg.vector_norm(deviations) / freedom.sqrt() if is_root else deviations.square().sum() / freedom
    return result.to(tensor.dtype)


def reduced(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """One of torch's losses over the chosen rows. It takes the loss's own arguments, all by name."""

    def of_chosen(chosen: Tensor, dim: int, /, **given: Any) -> Tensor:
        if loss in (F.cross_entropy, F.nll_loss) and not given["target"].is_floating_point():
            return loss(**given | {"target": filled(given["target"].long(), chosen, dim, given["ignore_index"])})
        each = loss(**given | {"reduction": "none"})
        if given["reduction"] == "mean":
            return mean(each, chosen, dim)
        total = filled(each, chosen, dim, 0).sum()
        return total if given["reduction"] == "sum" else dividing(torch.clone)(total, chosen)

    return of_chosen


def _along(chosen: Tensor, dim: int, tensor: Tensor) -> Tensor:
    return chosen[(...,) + (None,) * (tensor.dim() - dim - 1)]


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
