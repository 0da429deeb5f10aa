"""Normalisations that torch would hand to a fused kernel, which neither engine has."""

import torch
from torch import Tensor


def weight_norm(direction: Tensor, size: Tensor, dim: int = 0) -> Tensor:
    return direction * (size / torch.norm_except_dim(direction, 2, dim))
