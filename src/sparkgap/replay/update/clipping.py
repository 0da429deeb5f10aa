"""Gradient clipping within a step's program, with the CPU's arithmetic."""

from collections.abc import Sequence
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
