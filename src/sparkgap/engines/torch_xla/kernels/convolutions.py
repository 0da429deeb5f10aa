"""Some convolutions as matrix products, for the CPU backend. Its own are slow with a stride or with few channels.

These kernels run below autograd and functionalization, so they use the operators that copy in place of views.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparkgap.engines.lazy import unfolding


class _Axis(NamedTuple):
    """The height or the width of images whose channels come last."""

    dim: int
    length: int
    kernel: int
    stride: int
    padding: int

    @property
    def windows(self) -> int:
        return (self.length + 2 * self.padding - self.kernel) // self.stride + 1

    def unfold(self, images: Tensor) -> Tensor:
        """Put the values of each window side by side, in the last dimension."""
        padded, span = self._pad(images, self.padding, self.padding), (self.windows - 1) * self.stride + 1
        return torch.cat([torch.slice_copy(padded, self.dim, i, i + span, self.stride) for i in range(self.kernel)], 3)

    def fold(self, grad: Tensor) -> Tensor:
        """The gradient of `unfold`. Positions are summed by their remainder of the stride, and then interleaved."""
        size, reach = grad.shape[3] // self.kernel, (self.kernel - 1) // self.stride
        phases: dict[int, Tensor] = {}
        for i in range(self.kernel):
            shift, phase = divmod(i, self.stride)
            part = self._pad(torch.slice_copy(grad, 3, i * size, (i + 1) * size), shift, reach - shift)
            phases[phase] = phases[phase] + part if shift else part
        shape = list(phases[0].shape)
        shape[self.dim] *= self.stride
        padded = torch.view_copy(torch.cat(list(phases.values()), self.dim + 1), shape)
        return self._pad(padded, -self.padding, self.length + self.padding - shape[self.dim])

    def _pad(self, images: Tensor, before: int, after: int) -> Tensor:
        return torch.constant_pad_nd(images, [0, 0] * (3 - self.dim) + [before, after])


def convolutions_as_products(library: torch.library.Library) -> None:
    stock_forward = torch.library.get_kernel("aten::convolution_overrideable", "XLA")
    stock_backward = torch.library.get_kernel("aten::convolution_backward_overrideable", "XLA")

    def forward(keys: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
        axes = _axes(x, weight, *options)
        if axes is None or (bias is not None and bias.dtype != x.dtype):
            return stock_forward.call_boxed(keys, x, weight, bias, *options)
        rows = torch.mm(_patches(x, axes), torch.t_copy(_filters(weight)))
        return _channels_first(rows if bias is None else rows + bias, [len(x), axes[0].windows, axes[1].windows, -1])

    def backward(keys: Any, grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Any:
        axes = _axes(x, weight, *options[:-1])
        if axes is None:
            return stock_backward.call_boxed(keys, grad, x, weight, *options)
        (height, width), wanted = axes, options[-1]
        rows = torch.view_copy(_channels_last(grad), [-1, len(weight)])
        of_x = of_weight = None
        if wanted[0]:
            of_patches = torch.view_copy(torch.mm(rows, _filters(weight)), [len(x), height.windows, width.windows, -1])
            of_x = _channels_first(width.fold(height.fold(of_patches)), [len(x), height.length, width.length, -1])
        if wanted[1]:
            of_filters = torch.mm(torch.t_copy(rows), _patches(x, axes))
            of_weight = _channels_first(of_filters, [len(weight), height.kernel, width.kernel, -1])
        return of_x, of_weight, rows.sum(0) if wanted[2] else None

    library.impl("convolution_overrideable", forward, "XLA", with_keyset=True)
    library.impl("convolution_backward_overrideable", backward, "XLA", with_keyset=True)


def _axes(
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _: Sequence[int],
    groups: int,
) -> tuple[_Axis, _Axis] | None:
    """The height and the width, or None for a convolution that is left to XLA."""
    is_plain = x.dim() == 4 and not transposed and groups == 1 and set(dilation) == {1}
    if not is_plain or {x.dtype, weight.dtype} != {torch.float32} or not (x.numel() and weight.numel()):
        return None
    height, width = (_Axis(i + 1, x.shape[i + 2], weight.shape[i + 2], stride[i], padding[i]) for i in range(2))
    pays = unfolding.pays(x.numel(), weight.shape, len(x) * height.windows * width.windows)
    return (height, width) if pays and all(axis.stride <= axis.kernel for axis in (height, width)) else None


def _patches(x: Tensor, axes: tuple[_Axis, _Axis]) -> Tensor:
    """One row for each position of the result."""
    patches = axes[0].unfold(axes[1].unfold(_channels_last(x)))
    return torch.view_copy(patches, [-1, patches.shape[3]])


def _filters(weight: Tensor) -> Tensor:
    return torch.view_copy(_channels_last(weight), [len(weight), -1])


def _channels_last(images: Tensor) -> Tensor:
    return torch.permute_copy(images, [0, 2, 3, 1])


def _channels_first(values: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.permute_copy(torch.view_copy(values, shape), [0, 3, 1, 2])
