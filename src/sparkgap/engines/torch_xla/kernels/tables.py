"""Which of torch_xla's kernels get which remedy. `make test-operators` finds the entries.

The tuples hold overloads. In the sets and in `ON_HOST`, a name without a dot stands for all overloads.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

COMPOSITE = ("cross", "diag", "einsum", "inverse", "kl_div", "logdet", "qr", "selu", "std", "std.dim", "svd")
"""Overloads that torch defines by other operators. torch_xla's einsum ignores the matmul precision on a TPU."""

DECOMPOSED = (
    *("celu", "elu_backward", "hardsigmoid_backward", "hardswish_backward", "hardtanh_backward", "softshrink"),
    *(
        "count_nonzero",
        "glu_backward",
        "native_dropout_backward",
        "logit",
        "logsumexp",
        "max_unpool2d",
        "max_unpool3d",
        "rot90",
        "threshold",
    ),
)
"""Overloads for which torch's reference in Python takes the place of a wrong kernel."""

UNGUARDED = frozenset(
    (
        # Most of a step's operators are these, and a guard would cost every traced step time.
        *("add", "sub", "mul", "div", "clone", "full", "empty", "empty_strided", "new_empty_strided"),
        # torch has checked the view that each of these stands for.
        *("alias_copy", "detach_copy", "expand_copy", "permute_copy", "select_copy", "slice_copy", "split_copy"),
        *("split_with_sizes_copy", "squeeze_copy", "t_copy", "transpose_copy", "unbind_copy", "unsqueeze_copy"),
        *("view_copy", "_unsafe_view", "view_as_complex_copy", "view_as_real_copy", "_conj_copy"),
        *("select_scatter", "slice_scatter", "select_backward", "slice_backward"),
        # These move data, have no counterpart on the CPU, or are replaced whole.
        *("copy", "_to_copy", "_copy_from", "_copy_from_and_resize", "_to_cpu", "_local_scalar_dense", "lift"),
        *("_propagate_xla_data", "_convolution", "convolution_overrideable", "convolution_backward_overrideable"),
        *("einsum", "pixel_shuffle", "_pack_padded_sequence"),
        # The CPU's kernel trusts its indices, so it cannot be tried on made-up ones.
        "_embedding_bag_backward",
    )
)
ALSO_GUARDED = (
    *("addr", "all.dims", "any.dims", "convolution", "div.Tensor_mode", "eye.m", "isinf", "rot90", "soft_margin_loss"),
    *("index_put", "index_fill.int_Scalar", "index_fill.int_Tensor", "put", "_native_batch_norm_legit"),
    *("uniform_", "normal_", "exponential_", "random_", "random_.from", "random_.to", "bernoulli_.Tensor"),
)
"""Overloads that work in place, or that reach torch_xla's kernels by way of others."""

_WRONG_WHEN_FUNCTIONAL = (
    *("_chunk_cat", "_chunk_cat.out", "hash_tensor.out", "_native_batch_norm_legit.out"),
    *(
        f"linalg_matrix_rank.{form}"
        for form in ("out", "out_tol_tensor", "atol_rtol_tensor_out", "atol_rtol_float_out")
    ),
)
GROWING_IN_PLACE = (
    *(
        f"{name}_.Tensor"
        for name in ("eq", "ne", "ge", "gt", "le", "lt", "clamp", "clamp_min", "clamp_max", "copysign")
    ),
    *(f"{name}_.Tensor" for name in ("floor_divide", "fmod", "remainder", "pow", "xlogy")),
    *(f"bitwise_{name}_.Tensor" for name in ("and", "or", "xor", "left_shift", "right_shift")),
    *("div_.Tensor", "gcd_", "lcm_"),
    *("div_.Tensor_mode", "atan2_", "heaviside_", "hypot_", "igamma_", "igammac_", "ldexp_", "nextafter_"),
)
"""Overloads that would broadcast the tensor which they change, where the CPU raises."""
GUARDED_ABOVE_AUTOGRAD = (
    # torch_xla or sparkgap defines these at that level.
    *("max_pool2d", "max_pool3d", "batch_norm", "native_group_norm", "native_layer_norm"),
    *("upsample_nearest2d", "upsample_bilinear2d"),
    # torch takes another way through these on a device.
    *("max_pool1d", "linalg_svdvals"),
    # Functionalization lets wrong arguments pass, or fails on right ones.
    *GROWING_IN_PLACE,
    *("addbmm_", "addr_", "logit_", "masked_scatter_", "nan_to_num_", "polygamma_", *_WRONG_WHEN_FUNCTIONAL),
    *(f"{name}.out" for name in ("amax", "amin", "aminmax", "complex", "gather", "multinomial")),
    # Only the user's own calls of these come this way.
    *("t_copy", "transpose_copy.int", "split_with_sizes_copy", "slice_scatter"),
)

PROMOTING = frozenset(
    (
        *("cat", "stack", "slice_scatter", "as_strided_scatter", "cumsum", "cumprod"),
        *("floor_divide", "rsub", "mse_loss", "smooth_l1_loss"),
    )
)
"""Beside the elementwise operators, those that compute in the dtype of their result."""
ACCUMULATING = frozenset(
    (
        *("sum", "mean", "prod", "cumsum", "cumprod", "trace", "norm", "linalg_vector_norm", "logsumexp", "dot"),
        *("var", "std", "var_mean", "std_mean", "_cdist_forward", "_pdist_forward", "_prelu_kernel_backward"),
        *("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"),
        *("nll_loss_forward", "nll_loss2d_forward", "nll_loss_backward", "nll_loss2d_backward"),
        *("mse_loss", "smooth_l1_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"),
        *("avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d"),
        *("native_batch_norm", "native_batch_norm_backward", "_native_batch_norm_legit"),
        *("native_layer_norm", "native_group_norm"),
    )
)
"""These add up many elements, for which the CPU uses float32 at least."""
TAKING_EMPTY = frozenset(("cat", "sum"))
TAKING_COMPLEX = frozenset(("cat", "stack", "sum", "neg", "index", "index_select", "where"))


def _always(*_: Any, **__: Any) -> bool:
    return True


def _has_divisor(position: int) -> Callable[..., bool]:
    return lambda *args: len(args) > position and args[position] is not None


def _has_statistics(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *_: Any) -> bool:
    return mean is not None or not training


def _is_scattered(x: Tensor, source: Tensor, size: list[int], stride: list[int], *_: Any) -> bool:
    """torch_xla's takes no notice of the order of the strides."""
    steps = [step for length, step in zip(size, stride, strict=True) if length > 1]
    return steps != sorted(steps, reverse=True)


def _grows(x: Tensor, *others: Any, **_: Any) -> bool:
    return any(torch.broadcast_shapes(x.shape, each.shape) != x.shape for each in others if isinstance(each, Tensor))


def _wraps(x: Tensor, number: Any) -> bool:
    """The CPU compares bytes with the number modulo 256."""
    return x.dtype == torch.uint8 and isinstance(number, int) and not 0 <= number < 256


ON_HOST: dict[str, Any] = {
    # The signs of vectors are open, and XLA's differ from the CPU's.
    **dict.fromkeys(("_linalg_svd", "_linalg_eigh", "linalg_pinv"), _always),
    # These leave out results or errors, such as those that tell a singular matrix.
    **dict.fromkeys(("_linalg_slogdet", "linalg_inv_ex", "cholesky", "triangular_solve"), _always),
    **dict.fromkeys(("cummax", "_embedding_bag_forward_only", *_WRONG_WHEN_FUNCTIONAL), _always),
    "native_batch_norm": _has_statistics,
    "_native_batch_norm_legit": _has_statistics,
    "_native_batch_norm_legit.no_stats": lambda x, weight, bias, training, *_: not training,
    "native_batch_norm_backward": lambda *args: not args[7],
    **dict.fromkeys(("avg_pool2d", "avg_pool3d"), _has_divisor(6)),
    **dict.fromkeys(("avg_pool2d_backward", "avg_pool3d_backward"), _has_divisor(7)),
    "as_strided_scatter": _is_scattered,
    "multinomial": lambda x, count, *_, **__: count <= 0,
    **dict.fromkeys(GROWING_IN_PLACE, _grows),
    "masked_scatter_": lambda x, mask, _: _grows(x, mask),
    "addr_": lambda x, *_, **__: x.dim() != 2,
    **{f"{name}.Scalar": _wraps for name in ("eq", "ne", "ge", "gt", "le", "lt")},
    "pow.Tensor_Scalar": lambda x, power: isinstance(power, int) and power >= 64 and not x.is_floating_point(),
    "masked_scatter": lambda x, *_: x.dim() == 0,
    "_cdist_forward": lambda x, y, p, *_: p == 0,
    "_pdist_forward": lambda x, p=2.0: p in (0, math.inf),
}
"""The calls whose values torch_xla gets wrong."""
