"""Nearest and bilinear resizing of images, at the positions that the CPU's kernels use.

torch_xla's ignore a `scale_factor` that is not the ratio of the sizes, and take their gradients from the host on the
CPU backend.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

aten = torch.ops.aten


def resizing_as_on_cpu(library: torch.library.Library) -> None:
    library.impl("upsample_nearest2d", _nearest, "AutogradXLA")
    library.impl("upsample_bilinear2d", _bilinear, "AutogradXLA")


def _nearest(x: Tensor, size: Sequence[int], scales_h: float | None = None, scales_w: float | None = None) -> Tensor:
    for dim, length, scale in zip((2, 3), size, (scales_h, scales_w), strict=True):
        times = length // x.shape[dim]
        if times * x.shape[dim] == length and scale in (None, times):  # Its gradient is a sum, and not a scatter.
            x = torch.stack([x] * times, dim + 1).flatten(dim, dim + 1)
        else:
            sources = _sources(x, dim, aten.upsample_nearest2d, [length, 1], scale)
            x = x.index_select(dim, sources.long().to(x.device))
    return x.clone()


def _bilinear(
    x: Tensor, size: Sequence[int], align_corners: bool, scales_h: float | None = None, scales_w: float | None = None
) -> Tensor:
    if not x.is_floating_point():
        return aten.upsample_bilinear2d(x.cpu(), size, align_corners, scales_h, scales_w).to(x.device)
    result = x.to(torch.promote_types(x.dtype, torch.float32))
    for dim, length, scale in zip((2, 3), size, (scales_h, scales_w), strict=True):
        sources = _sources(x, dim, aten.upsample_bilinear2d, [length, 1], align_corners, scale)
        below = sources.long()
        above, weight = (below + 1).clamp(max=x.shape[dim] - 1), (sources - below).view(-1, *[1] * (3 - dim))
        first, second = (result.index_select(dim, index.to(x.device)) for index in (below, above))
        result = first * (1 - weight).to(x.device) + second * weight.to(x.device)
    return result.to(x.dtype)


def _sources(x: Tensor, dim: int, resize: Callable[..., Tensor], *options: object) -> Tensor:
    """Where each new row or column lies among the old ones. The CPU tells, by resizing a column of positions."""
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    return resize(torch.arange(x.shape[dim], dtype=dtype, device="cpu").view(1, 1, -1, 1), *options).flatten()
