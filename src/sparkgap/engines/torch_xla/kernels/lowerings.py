"""Cheaper forms of common operators. The results are those of torch_xla's own, but for rounding."""

import math
from typing import Any

import torch
from torch import Tensor

# Above this many rows, XLA's CPU backend sums columns with a windowed reduction that it does not vectorise.
_FEW_ROWS = 32


def plain_attention(library: torch.library.Library) -> None:
    """Without a mask of the user's no row is all hidden, so the passes that torch spends on such rows can go."""
    stock = torch.ops.aten.scaled_dot_product_attention.default.decompose

    def attend(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        if attn_mask is not None or enable_gqa or {q.dtype, k.dtype, v.dtype} != {torch.float32} or not q.numel():
            return stock(q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        scores = (q @ k.transpose(-1, -2)) * (q.shape[-1] ** -0.5 if scale is None else scale)
        if is_causal:
            scores = scores + scores.new_full(scores.shape[-2:], -math.inf).triu(1)
        weights = scores.softmax(-1)
        return (torch.dropout(weights, dropout_p, True) if dropout_p else weights) @ v

    library.impl("scaled_dot_product_attention", attend, "AutogradXLA")


def column_sums_as_products(library: torch.library.Library) -> None:
    """For the CPU backend, where the gradients of biases otherwise take a sixth of a small transformer's step."""
    stock = torch.library.get_kernel("aten::sum.dim_IntList", "XLA")

    def total(keys: Any, x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
        leading = len(dim or ())
        rows, kept = math.prod(x.shape[:leading]), x.shape[leading:]
        is_columns = sorted(dim or ()) == list(range(leading)) and rows > _FEW_ROWS and math.prod(kept) > 1
        if not is_columns or x.dtype != torch.float32 or dtype is not None:
            return stock.call_boxed(keys, x, dim, keepdim, dtype=dtype)
        # With one row of ones, XLA would choose a slow matrix-vector loop. So there are two rows of halves.
        first = torch.slice_copy(torch.view_copy(x, [1, -1]), 1, 0, rows)
        halves = torch.fill(torch.expand_copy(first, [2, rows]), 0.5)
        product = stock.call_boxed(keys, torch.mm(halves, torch.view_copy(x, [rows, -1])), [0], False)
        return torch.view_copy(product, [*[1] * (leading * keepdim), *kept])

    library.impl("sum.dim_IntList", total, "XLA", with_keyset=True, allow_override=True)


def layer_norm_by_rows(library: torch.library.Library) -> None:
    """For a mesh. torch_xla's goes through batch norm, for which XLA gathers the whole batch on every device."""

    def normalise(
        x: Tensor,
        shape: Any,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
        *_: Any,
        **__: Any,
    ) -> Tensor:
        if tuple(x.shape[x.dim() - len(shape) :]) != tuple(shape):
            raise RuntimeError(f"Layer norm over {list(shape)} cannot take an input of shape {list(x.shape)}.")
        dims, wide = list(range(-len(shape), 0)), x.to(torch.promote_types(x.dtype, torch.float32))
        centred = wide - wide.mean(dims, keepdim=True)
        result = centred * torch.rsqrt((centred * centred).mean(dims, keepdim=True) + eps)
        result = result if weight is None else result * weight
        return (result if bias is None else result + bias).to(x.dtype)

    library.impl("layer_norm", normalise, "AutogradXLA")
