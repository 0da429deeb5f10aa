"""Operators for which torch_xla gives a wrong value, gradient, shape or dtype, and no error.

Kernels for the key `XLA` run below autograd and functionalization, so they use copying operators in place of views.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparkgap.core import torch_operators, torch_private
from sparkgap.engines import host
from sparkgap.engines.torch_xla import private
from sparkgap.engines.torch_xla.kernels import extrema, tables

aten = torch.ops.aten
Stock = Callable[..., Any]


def repair_operators(library: torch.library.Library) -> None:
    for name in tables.COMPOSITE:
        for key in ("AutogradXLA", "XLA"):
            library.impl(name, torch_operators.composite(torch_operators.named(name)), key)
    for name in tables.DECOMPOSED:
        library.impl(name, torch_operators.decomposition(torch_operators.named(name)), "XLA")
    for key, wrappers in _WRAPPED.items():
        for name, wrapper in wrappers.items():
            stock = torch_private.kernel_in_force(name, key)
            library.impl(name, partial(_call_wrapper, wrapper, stock), key, with_keyset=True, allow_override=True)


def _call_wrapper(wrapper: Callable[..., Any], stock: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The dispatcher leaves out trailing arguments that equal their defaults."""
    return wrapper(partial(stock, keys), *args, **kwargs)


def _reduce(stock: Stock, x: Tensor, dim: Sequence[int] | None = None, *options: Any, **named: Any) -> Any:
    """No dimension means all of them, as in `x.amax()`. torch_xla reduces none."""
    return stock(x, dim or list(range(x.dim())), *options, **named)


def _vector_norm(stock: Stock, x: Tensor, order: float = 2, *options: Any, **named: Any) -> Tensor:
    kernel = stock if math.isfinite(order) else partial(_norm, stock)
    return _reduce(lambda _, *rest: kernel(x, order, *rest, **named), x, *options)


def _norm(stock: Stock, x: Tensor, p: float | None = 2, *where: Any, **named: Any) -> Tensor:
    """torch_xla's infinity norm is always 1."""
    if p is None or math.isfinite(p):
        return stock(x, p, *where, **named)
    return _reduce(torch.amax if p > 0 else torch.amin, x.to(named.get("dtype") or x.dtype).abs(), *where)


def _divide(stock: Stock, x: Tensor | float, y: Tensor | float) -> Tensor:
    """torch_xla's drops the imaginary parts. A Python number arrives as such, but its kernel takes only tensors."""
    if torch.result_type(x, y).is_complex:
        return host.compute(aten.div.Tensor, x, y)
    if not isinstance(x, Tensor):
        return aten.reciprocal(y) * x
    return stock(x, y) if isinstance(y, Tensor) else aten.div.Scalar(x, y)


def _divide_rounding(stock: Stock, x: Tensor, y: Tensor, *, rounding_mode: str | None = "floor") -> Tensor:
    """torch_xla's rounds the quotient to a float first, so `1 // 0.1` is 10, and large integers lose digits."""
    if rounding_mode is None:
        return x / y
    if x.is_floating_point():
        a, b = (each.to(torch.promote_types(x.dtype, torch.float32)) for each in (x, y))
        if rounding_mode == "trunc":
            return stock(x, y, rounding_mode=rounding_mode)
        rest = torch.fmod(a, b)
        quotient = torch.where(b == 0, a / b, ((a - rest) / b).round())
    else:
        shape = torch.broadcast_shapes(x.shape, y.shape)
        a, b = (torch.expand_copy(each.to(x.device if y.is_cpu else y.device), shape) for each in (x, y))
        quotient = private.lowering.quotient(a, b)
        rest = a - quotient * b
    is_rounded_up = (rest != 0) & ((rest < 0) != (b < 0)) & (b != 0)
    return (quotient - is_rounded_up.to(a.dtype)).to(x.dtype) if rounding_mode == "floor" else quotient


def _remainder(_: Stock, x: Tensor, y: Tensor | float) -> Tensor:
    """torch_xla's adds the divisor first, which may be infinite or overflow."""
    rest = torch.fmod(x, y)
    return torch.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


def _power(stock: Stock, x: Tensor, y: Tensor) -> Tensor:
    """For torch_xla, the integer -1 to a negative power is 0."""
    return stock(x, y) if x.is_floating_point() or not x.is_signed() else stock(x, torch.where(x == -1, y & 1, y))


def _is_special(stock: Stock, x: Tensor) -> Tensor:
    """torch_xla takes the lowest integer for -inf."""
    return stock(x) if x.is_floating_point() else torch.zeros(x.shape, dtype=torch.bool, device=x.device)


def _pixel_shuffle(_: Stock, x: Tensor, factor: int) -> Tensor:
    """torch_xla's mixes up the shapes of different factors."""
    *batch, channels, height, width = x.shape
    if factor < 1 or channels % factor**2:
        raise RuntimeError(f"pixel_shuffle cannot divide {channels} channels by the square of the factor {factor}.")
    tiles = torch.view_copy(x, [math.prod(batch) * channels // factor**2, factor, factor, height, width])
    shape = [*batch, channels // factor**2, height * factor, width * factor]
    return torch.view_copy(torch.permute_copy(tiles, [0, 3, 1, 4, 2]), shape)


def _tensordot(stock: Stock, x: Tensor, *args: Any) -> Tensor:
    """On a device torch takes a way that has no kernel for booleans."""
    return host.compute(aten.tensordot.default, x, *args) if x.dtype == torch.bool else stock(x, *args)


def _squeeze(stock: Stock, x: Tensor, dim: Any) -> Tensor:
    """A 0-d tensor counts as having one dimension, but not for torch_xla."""
    return stock(x if x.dim() else torch.view_copy(x, [1]), dim)


def _by_index(stock: Stock, x: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """torch_xla's end the process on an index that comes straight from `sort` or `topk`."""
    return stock(x, dim, torch.view_copy(index.to(x.device), index.shape), *args, **kwargs)


def _linspace(_: Stock, *args: Any, device: torch.device, **options: Any) -> Tensor:
    """torch_xla's rounds otherwise, which shows in integers. The CPU's needs nothing from the device."""
    return torch.linspace(*args, device="cpu", **options).to(device)


def _bias_in_float32(stock: Stock, grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """torch_xla sums the gradient of a convolution's bias in its own dtype."""
    of_x, of_weight, of_bias = stock(grad, *args)
    is_narrow = of_bias is not None and grad.element_size() < 4
    return of_x, of_weight, grad.sum([0, *range(2, grad.dim())]) if is_narrow else of_bias


def _native_batch_norm(
    stock: Stock, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any, **out: Any
) -> Any:
    """This overload does not declare that it updates the statistics, so they would not come back from the host."""
    kernel = aten._native_batch_norm_legit if rest[0] and mean is not None and variance is not None else stock
    return kernel(x, weight, bias, mean, variance, *rest, **out)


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


def _pack(_: Stock, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """torch_xla's cannot return the batch sizes, which belong on the host. The CPU packs the positions instead."""
    positions = torch.arange(x.shape[0] * x.shape[1], device="cpu").view(x.shape[:2])
    rows, batch_sizes = aten._pack_padded_sequence(positions, lengths.cpu(), batch_first)
    return x.flatten(0, 1).index_select(0, rows.to(x.device)), batch_sizes


_WRAPPED: dict[str, dict[str, Callable[..., Any]]] = {
    "XLA": {
        **{f"norm.{form}": _norm for form in ("Scalar", "ScalarOpt_dtype", "ScalarOpt_dim", "ScalarOpt_dim_dtype")},
        **dict.fromkeys(("sum.dim_IntList", "mean.dim", "logsumexp"), _reduce),
        **{f"{name}.correction": _reduce for name in ("var", "std", "var_mean", "std_mean")},
        "linalg_vector_norm": _vector_norm,
        **extrema.BELOW_AUTOGRAD,
        **dict.fromkeys(("remainder.Tensor", "remainder.Scalar"), _remainder),
        **dict.fromkeys(("isnan", "isneginf"), _is_special),
        **dict.fromkeys(
            ("index_select", "index_add", "index_copy", "index_fill.int_Scalar", "index_fill.int_Tensor"), _by_index
        ),
        **dict.fromkeys(("squeeze_copy.dim", "squeeze_copy.dims"), _squeeze),
        "pixel_shuffle": _pixel_shuffle,
        "threshold_backward": lambda _, grad, x, limit: grad.masked_fill(x <= limit, 0),  # It passes where x is NaN.
        "pow.Tensor_Tensor": _power,
        "convolution_backward": _bias_in_float32,
        "div.Tensor": _divide,
        "div.Scalar": lambda stock, x, y: _divide(stock, x, y) if torch.result_type(x, y).is_complex else stock(x, y),
        "div.Tensor_mode": _divide_rounding,
        "floor_divide": _divide_rounding,
        "linspace": _linspace,
        "diagonal_copy": _diagonal,
        "diagonal_scatter": _diagonal_scatter,
    },
    "AutogradXLA": {
        **dict.fromkeys(("native_batch_norm", "native_batch_norm.out"), _native_batch_norm),
        "tensordot": _tensordot,
        "nll_loss": _nll_loss,
        "_pack_padded_sequence": _pack,
        "tensor_split.tensor_indices_or_sections": lambda stock, x, indices, *dim: stock(x, indices.cpu(), *dim),
        **extrema.ABOVE_AUTOGRAD,
    },
}
