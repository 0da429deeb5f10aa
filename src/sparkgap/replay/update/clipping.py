"""Gradient clipping and the update after it, within a step's program, with the CPU's arithmetic."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparkgap.replay.update.rules import Layout, apply_update


class Clipping(NamedTuple):
    by_norm: bool
    limit: float
    returns_norm: bool = False
    needs_finite: bool = False
    """If the norm is not finite, nothing is then clipped or updated."""


@torch.no_grad()
def clip_and_update(
    clipping: Clipping | None,
    layout: Layout,
    parameters: Sequence[Tensor],
    grads: Sequence[Tensor],
    rest: Sequence[Tensor],
) -> list[Tensor]:
    """As `apply_update`. The norm of the gradients follows its results, if that is to be returned."""
    if clipping is None:
        return apply_update(layout, parameters, grads, rest)
    if not clipping.by_norm:
        return apply_update(layout, parameters, [grad.clamp(-clipping.limit, clipping.limit) for grad in grads], rest)
    norm = torch.stack([grad.float().square().sum() for grad in grads]).sum().sqrt()
    factor, is_finite = clipping.limit / (norm + 1e-6), norm.isfinite()
    factor = torch.where((factor > 1) | ~is_finite if clipping.needs_finite else factor > 1, 1.0, factor)
    guarded = [(tensor, tensor.clone()) for tensor in (*parameters, *rest[1:]) if clipping.needs_finite]
    results = apply_update(layout, parameters, [(grad * factor).to(grad.dtype) for grad in grads], rest)
    for tensor, before in guarded:
        tensor.copy_(torch.where(is_finite, tensor, before))
    return [*results, norm.to(grads[0].dtype)] if clipping.returns_norm else results
