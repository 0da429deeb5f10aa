"""Operators for which torch_xla gives a wrong value, gradient, shape or dtype, and no error.

Kernels for the key `XLA` run below autograd and functionalization, so they use copying operators in place of views.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
Stock = Callable[..., Any]


def repair_operators(library: torch.library.Library) -> None:
    for name, kernel in _REPLACED.items():
        library.impl(name, kernel, "XLA")
    for key, wrappers in _WRAPPED.items():
        for name, wrapper in wrappers.items():
            stock = torch.library.get_kernel(f"aten::{name}", key)
            library.impl(name, partial(_call_wrapper, wrapper, stock), key, with_keyset=True)


def _call_wrapper(wrapper: Callable[..., Any], stock: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The dispatcher leaves out trailing arguments that equal their defaults."""
    return wrapper(partial(stock.call_boxed, keys), *args, **kwargs)


def _elu_backward(grad: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor) -> Tensor:
    """torch_xla's takes the input for the result, so its gradient is wrong for every negative input."""
    below_zero = x + alpha * scale if is_result else torch.exp(x * input_scale) * (alpha * scale)
    return torch.where(x <= 0, grad * input_scale * below_zero, grad * scale)


def _celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """torch_xla leaves `alpha` out of a graph's key, and so reuses the program of another value."""
    return torch.where(x > 0, x, torch.expm1(x / alpha) * alpha)


def _hardtanh_backward(grad: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    """torch_xla's lets the gradient through at the bounds, such as ReLU6's zero."""
    return grad.masked_fill((x <= low) | (x >= high), 0)


def _pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    """torch_xla leaves `factor` out of a graph's key."""
    *batch, channels, height, width = x.shape
    if factor < 1 or channels % factor**2:
        raise RuntimeError(f"pixel_shuffle cannot divide {channels} channels by the square of the factor {factor}.")
    tiles = torch.permute_copy(torch.view_copy(x, [-1, factor, factor, height, width]), [0, 3, 1, 4, 2])
    return torch.view_copy(tiles, [*batch, channels // factor**2, height * factor, width * factor])


def _count_nonzero(x: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    """torch_xla's counts in the input's dtype."""
    return _reduce(torch.sum, (x != 0).long(), [dim] if isinstance(dim, int) else dim)


def _reduce(stock: Stock, x: Tensor, dim: Sequence[int] | None = None, *options: Any, **named: Any) -> Any:
    """No dimension means all of them, as in `x.amax()`. torch_xla reduces none."""
    return stock(x, dim or list(range(x.dim())), *options, **named)


def _vector_norm(stock: Stock, x: Tensor, order: float = 2, *options: Any, **named: Any) -> Tensor:
    return _reduce(lambda _, *rest: stock(x, order, *rest, **named), x, *options)


def _norm(stock: Stock, x: Tensor, p: float | None = 2, *where: Any, **named: Any) -> Tensor:
    """torch_xla's infinity norm is always 1."""
    if p is None or math.isfinite(p):
        return stock(x, p, *where, **named)
    return _reduce(torch.amax if p > 0 else torch.amin, x.to(named.get("dtype", x.dtype)).abs(), *where)


def _promoted(stock: Stock, x: Tensor, *others: Tensor | float | None) -> Tensor:
    """torch_xla's result has the first operand's dtype, so `where(c, integers, floats)` loses the fractions."""
    dtype = reduce(
        torch.promote_types, [torch.result_type(x, other) for other in others if other is not None] or [x.dtype]
    )
    return stock(*(each.to(dtype) if isinstance(each, Tensor) else each for each in (x, *others)))


def _bitwise(stock: Stock, x: Tensor, other: Tensor | int) -> Tensor:
    """A Python number arrives as such, but the stock kernel takes only a tensor."""
    if not isinstance(other, Tensor):
        other = torch.full((), other, dtype=torch.result_type(x, other), device=x.device)
    return _promoted(stock, x, other)


def _where(stock: Stock, condition: Tensor, x: Tensor, other: Tensor) -> Tensor:
    return _promoted(partial(stock, condition), x, other)


def _cumulative(stock: Stock, x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """torch_xla keeps the input's dtype, so the running sum of a mask never passes 1."""
    is_whole_number = not (x.is_floating_point() or x.is_complex())
    return stock(x.to(dtype or (torch.int64 if is_whole_number else x.dtype)), dim)


def _diagonal(stock: Stock, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """Asked for the first two dimensions, torch_xla takes the last two. The other order names the same elements."""
    is_misread = x.dim() > 2 and (dim1 % x.dim(), dim2 % x.dim()) == (0, 1)
    return stock(x, -offset, dim2, dim1) if is_misread else stock(x, offset, dim1, dim2)


def _diagonal_scatter(stock: Stock, x: Tensor, source: Tensor, *place: int) -> Tensor:
    return _diagonal(lambda target, *mended: stock(target, source, *mended), x, *place)


def _nll_loss(stock: Stock, x: Tensor, target: Tensor, *options: Any) -> Tensor:
    """torch_xla's aborts the process on an input that is no batch."""
    if x.dim() == 1:
        return stock(x.unsqueeze(0), target.reshape(1), *options).reshape(())
    return stock(x, target, *options)


def _max_pool(with_indices: Stock, stock: Stock, x: Tensor, *options: Any) -> Tensor:
    """torch_xla's gradient ignores `dilation`. Its variant with indices knows to use the host."""
    is_dilated = len(options) > 3 and set(options[3]) != {1}
    return with_indices(x, *options)[0] if is_dilated else stock(x, *options)


def _on_host_if(is_wrong: Callable[..., bool], operator: Stock, stock: Stock, x: Tensor, *args: Any, **kw: Any) -> Any:
    if not is_wrong(x, *args):
        return stock(x, *args, **kw)
    result = operator(x.cpu(), *args, **kw)
    return result.to(x.device) if isinstance(result, Tensor) else tuple(part.to(x.device) for part in result)


def _has_divisor(_: Tensor, *options: Any) -> bool:
    return len(options) > 5 and options[5] is not None


def _is_batch(x: Tensor, *_: Any) -> bool:
    return x.dim() > 2


def _is_limit(_: Tensor, p: float = 2.0) -> bool:
    return p in (0, math.inf)


_REPLACED: dict[str, Callable[..., Tensor]] = {
    "elu_backward": _elu_backward,
    "celu": _celu,
    "hardtanh_backward": _hardtanh_backward,
    "pixel_shuffle": _pixel_shuffle,
    "count_nonzero": _count_nonzero,
    "count_nonzero.dim_IntList": _count_nonzero,
}
_WRAPPED: dict[str, dict[str, Callable[..., Any]]] = {
    "XLA": {
        **{f"norm.{form}": _norm for form in ("Scalar", "ScalarOpt_dtype", "ScalarOpt_dim", "ScalarOpt_dim_dtype")},
        **{f"{name}{form}": _promoted for name in ("clamp", "clamp_min", "clamp_max") for form in ("", ".Tensor")},
        **dict.fromkeys(("maximum", "minimum", "remainder.Scalar", "remainder.Tensor"), _promoted),
        **{f"bitwise_{name}.Tensor": _bitwise for name in ("and", "or", "xor")},
        "where.self": _where,
        "cumsum": _cumulative,
        "cumprod": _cumulative,
        "diagonal_copy": _diagonal,
        "diagonal_scatter": _diagonal_scatter,
    },
    "AutogradXLA": {
        **dict.fromkeys(("amax", "amin", "sum.dim_IntList", "mean.dim", "logsumexp"), _reduce),
        **{f"{name}.correction": _reduce for name in ("var", "std", "var_mean", "std_mean")},
        "linalg_vector_norm": _vector_norm,
        "nll_loss": _nll_loss,
        "max_pool2d": partial(_max_pool, aten.max_pool2d_with_indices),
        "max_pool3d": partial(_max_pool, aten.max_pool3d_with_indices),
        "avg_pool2d": partial(_on_host_if, _has_divisor, aten.avg_pool2d),
        "avg_pool3d": partial(_on_host_if, _has_divisor, aten.avg_pool3d),
        "_pdist_forward": partial(_on_host_if, _is_limit, torch.pdist),
        "_linalg_svd": partial(_on_host_if, _is_batch, aten._linalg_svd),
        "svd": partial(_on_host_if, _is_batch, aten.svd),
    },
}
