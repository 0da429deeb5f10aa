"""Where torch leaves part of a result open, the part that it defines."""

from functools import partial

import torch


def part(name, function):
    return partial(_RULES[name], function) if name in _RULES else function


def gradient(name, x, grad):
    """Equal elements may trade their gradients where it is open which of them is chosen."""
    if _RULES.get(name) is not _selection or grad.shape != x.shape:
        return grad
    groups = x.detach().double().unique(return_inverse=True)[1].flatten()
    return torch.zeros(x.numel(), dtype=torch.float64).index_add(0, groups, grad.flatten().double())[groups].to(grad)


def beside_infinities(got, right):
    """Whether arithmetic on infinities ends in NaN or in an infinity depends on its order."""
    if not (torch.is_tensor(got) and torch.is_tensor(right) and right.is_floating_point()):
        return got
    if (got.shape, got.dtype, got.layout) != (right.shape, right.dtype, torch.strided):
        return got
    return torch.where((got.isnan() & right.isinf()) | (got.isinf() & right.isnan()), right, got)


def _uninitialised(function, *args, **kwargs):
    return torch.zeros_like(function(*args, **kwargs))


def _resized(function, x, *args, **kwargs):
    """Elements beyond the old ones are uninitialised."""
    count, result = x.numel(), function(x, *args, **kwargs)
    return result.flatten()[:count], torch.zeros_like(result)


def _to_integer(function, x, **kwargs):
    """What NaN and infinities become is undefined."""
    return function(x, **kwargs).masked_fill(~x.isfinite(), 0)


def _selection(function, x, k, dim=-1, *args, **kwargs):
    """The index of any equal element will do, and the order of `topk` is open unless it is sorted."""
    values, indices = function(x, k, dim, *args, **kwargs)
    kept = indices if indices.dim() == x.dim() else indices.unsqueeze(dim)
    chosen = x.detach().gather(dim, kept).view(values.shape)
    if len(args) > 1 and not args[1]:
        values, chosen = values.sort(dim).values, chosen.sort(dim).values
    return values, chosen, torch.zeros_like(indices)


def _stable(function, x, *args, **kwargs):
    """The order of equal elements is open, and on the CPU depends on the processor. The JAX engine keeps it."""
    if x.device.type == "jax":
        return function(x, *args, **kwargs)
    return function(x, **{**dict(zip(("dim", "descending"), args, strict=False)), **kwargs, "stable": True})


def _stable_rows(function, x, **kwargs):
    return function(x, **kwargs) if kwargs or x.device.type == "jax" else x.sort(dim=0, stable=True).values


def _counted(function, x, *args, **kwargs):
    """The CPU has no histogram of integers. The devices have CUDA's."""
    if not x.is_cpu or x.dtype not in (torch.int32, torch.int64):
        return function(x, *args, **kwargs)
    return function(x.double(), *args, **kwargs).to(x.dtype)


_UNINITIALISED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_RULES = {
    **dict.fromkeys(_UNINITIALISED, _uninitialised),
    **dict.fromkeys(("resize_", "resize_as_"), _resized),
    **dict.fromkeys(("topk", "kthvalue"), _selection),
    **dict.fromkeys(("sort", "argsort"), _stable),
    "histc": _counted,
    "msort": _stable_rows,
    **dict.fromkeys(("byte", "char", "short", "int", "long"), _to_integer),
}
