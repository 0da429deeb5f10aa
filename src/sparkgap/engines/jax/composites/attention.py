"""Attention. Beyond a thousand tokens it goes through the queries in blocks, so its memory is linear in the length."""

import functools
import math
import warnings
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from jax import lax
from jax import numpy as jnp
from jax.sharding import PartitionSpec
from torch import Tensor

from sparkgap.cluster.sharding import DATA
from sparkgap.engines.jax import functions, target
from sparkgap.engines.jax.arrays import Array
from sparkgap.engines.jax.lowerings.normalisation import safe_softmax
from sparkgap.engines.jax.lowerings.products import product
from sparkgap.engines.jax.lowerings.random import chances

_SHORT = 2**20
"""The scores of one head that may be kept whole."""
_BLOCK = 2**23
"""The scores of all heads in one block."""
_TILE = 128


def _attend(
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
    if enable_gqa and min(q.dim(), k.dim(), v.dim()) > 2 and k.numel() and v.numel():
        k, v = (each.repeat_interleave(max(1, q.shape[-3] // each.shape[-3]), -3) for each in (k, v))
    if not _is_regular(q, k, v, attn_mask, dropout_p, is_causal):
        return NotImplemented
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if q.shape[-2] * k.shape[-2] > _SHORT:
        operands = [q, k, v, *[attn_mask] * (attn_mask is not None), *([functions.seed()] if dropout_p else [])]
        options = {"scale": scale, "is_causal": is_causal, "dropout": dropout_p}
        (result,) = functions.differentiable(_long, operands, **options)  # type: ignore[arg-type]
    elif attn_mask is None and q.dtype == torch.float32:
        # Without a mask no row is all hidden, so the passes that torch spends on such rows can go.
        scores = (q @ k.transpose(-1, -2)) * scale
        weights = (scores + scores.new_full(scores.shape[-2:], -math.inf).triu(1) if is_causal else scores).softmax(-1)
        result = (torch.dropout(weights, dropout_p, True) if dropout_p else weights) @ v
    else:
        stock = torch.ops.aten.scaled_dot_product_attention.default.decompose
        result = stock(q, k, v, attn_mask, dropout_p, is_causal, scale=scale)
    # The CPU's result lies as the queries do, so code may view it with the heads merged.
    is_by_token = q.dim() == 4 and q.stride(1) < q.stride(2) < q.stride(0) and q.shape == result.shape
    return result.transpose(1, 2).contiguous().transpose(1, 2) if is_by_token else result


def _is_regular(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, is_causal: bool) -> bool:
    """torch has the messages for the other calls."""
    if not all(x.dim() > 1 and x.numel() and x.dtype == q.dtype and x.device == q.device for x in (q, k, v)):
        return False
    if not q.is_floating_point() or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2] or not 0 <= dropout < 1:
        return False
    try:
        scores = (*np.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2]), q.shape[-2], k.shape[-2])
        fits = mask is None or (mask.dim() > 1 and np.broadcast_shapes(mask.shape, scores) == scores)
    except ValueError:
        return False
    is_usable = mask is None or (mask.dtype in (torch.bool, torch.float32, q.dtype) and mask.device == q.device)
    return fits and is_usable and (mask is None or not is_causal)


def _long(q: Array, k: Array, v: Array, *others: Array, scale: float, is_causal: bool, dropout: float) -> list[Array]:
    if target.current.platform == "tpu" and not others and _suits_kernel(q, k, v):
        kinds = tuple(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in (q, k, v))
        if _compiles(target.current, kinds, is_causal):
            return [_with_kernel(q, k, v, scale=scale, is_causal=is_causal)]
    mask = others[0] if len(others) > bool(dropout) else None
    heads, length = math.prod(np.broadcast_shapes(q.shape[:-2], k.shape[:-2])), q.shape[-2]
    size = min(length, max(_TILE, _BLOCK // (heads * k.shape[-2]) // _TILE * _TILE))

    @jax.checkpoint
    def block(start: Array) -> Array:
        scores = product(lax.dynamic_slice_in_dim(q, start, size, -2), k.mT) * scale
        if mask is not None:
            rows = mask if mask.shape[-2] == 1 else lax.dynamic_slice_in_dim(mask, start, size, -2)
            scores = jnp.where(rows, scores, -jnp.inf) if mask.dtype == bool else scores + rows
        if is_causal:
            is_seen = start + jnp.arange(size, dtype=np.int32)[:, None] >= jnp.arange(k.shape[-2], dtype=np.int32)
            scores = jnp.where(is_seen, scores, -jnp.inf)
        weights = safe_softmax(scores, -1)
        if dropout:
            key = jax.random.fold_in(functions.key(others[-1]), start)
            weights = weights * (chances(key, weights.shape) >= dropout) / (1 - dropout)
        return product(weights.astype(v.dtype), v).astype(q.dtype)

    # The last block ends with the last query, and so may overlap the one before.
    starts = np.minimum(np.arange(0, length, size), length - size).astype(np.int32)
    blocks = jnp.moveaxis(lax.map(block, starts), 0, -3)
    rows, end = blocks.reshape(*blocks.shape[:-3], -1, blocks.shape[-1]), (len(starts) - 1) * size
    return [jnp.concatenate([rows[..., :end, :], rows[..., end - length :, :]], -2)]


def _suits_kernel(q: Array, k: Array, v: Array) -> bool:
    is_tiled = (
        q.shape[-2] % _TILE == 0 and k.shape[-2] % _TILE == 0 and (q.shape[-1] <= _TILE or q.shape[-1] % _TILE == 0)
    )
    is_alike = q.ndim == 4 and k.shape == v.shape and q.shape[:2] == k.shape[:2]
    return is_tiled and is_alike and q.dtype in (np.float32, jnp.bfloat16)


def _with_kernel(q: Array, k: Array, v: Array, scale: float, is_causal: bool) -> Array:
    """JAX's Pallas kernel for TPUs. It takes no 64-bit types, and XLA cannot partition it."""
    from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention

    kernel = partial(flash_attention, causal=is_causal, sm_scale=scale)
    if mesh := getattr(target.current, "mesh", None):
        rows = PartitionSpec(DATA if len(q) % mesh.shape.get(DATA, len(q) + 1) == 0 else None)
        kernel = jax.shard_map(kernel, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)

    def forward(*operands: Array) -> tuple[Array, Any]:
        with jax.enable_x64(False):
            return jax.vjp(kernel, *operands)

    def backward(pull: Any, grad: Array) -> Any:
        with jax.enable_x64(False):
            return pull(grad)

    attend = jax.custom_vjp(lambda *operands: forward(*operands)[0])
    attend.defvjp(forward, backward)
    return attend(q, k, v)


@functools.cache
def _compiles(where: target.Target, kinds: tuple[Any, ...], is_causal: bool) -> bool:
    def both_passes(*operands: Array) -> Any:
        result, pull = jax.vjp(partial(_with_kernel, scale=1.0, is_causal=is_causal), *operands)
        return result, pull(result)

    try:
        where.try_out(both_passes, kinds)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:200]
        warnings.warn(
            f"JAX's attention kernel does not compile for queries of shape {list(kinds[0].shape)} ({reason}), so "
            "attention is computed in blocks, which is slower. A newer libtpu may compile it.",
            stacklevel=1,
        )
        return False
    return True


REPLACEMENTS = {"scaled_dot_product_attention": _attend}
