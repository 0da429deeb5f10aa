"""Gradient clipping with the CPU's arithmetic. torch_xla replaces torch's with a version that ignores NaN."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Clipping(NamedTuple):
    by_norm: bool
    limit: float

    def __call__(self, grads: Sequence[Tensor]) -> list[Tensor]:
        if not self.by_norm or not grads:
            return [grad.clamp(-self.limit, self.limit) for grad in grads]
        norm = torch.stack([grad.float().square().sum() for grad in grads]).sum().sqrt()
        factor = self.limit / (norm + 1e-6)
        factor = torch.where(factor > 1, 1.0, factor)
        return [(grad * factor).to(grad.dtype) for grad in grads]

    @torch.no_grad()
    def in_place(self, parameters: Iterable[Tensor]) -> None:
        grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
        for grad, clipped in zip(grads, self(grads), strict=True):
            grad.copy_(clipped)
