"""Kernels that replace torch_xla's where those differ from the CPU's. They are in force only during a run."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from sparkgap.core import torch_private
from sparkgap.engines.lazy import autocast, experts, norms, sparse
from sparkgap.engines.torch_xla.kernels import convolutions, guard, lowerings, repairs, resizing, scatters


@contextmanager
def corrected_kernels(on_host: bool, on_mesh: bool) -> Iterator[None]:
    with torch_private.scoped_kernels() as library, ExitStack() as stack:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
            library.impl("batch_norm", _batch_norm, "AutogradXLA")
            library.impl("_weight_norm", norms.weight_norm, "AutogradXLA")
            _fill_masks_in_place(library)
            _set_without_freezing(library)
            repairs.repair_operators(library)
            resizing.resizing_as_on_cpu(library)
            lowerings.plain_attention(library)
            if on_mesh:
                lowerings.layer_norm_by_rows(library)
                scatters.with_narrow_indices(library)
            elif on_host:
                lowerings.column_sums_as_products(library)
                convolutions.convolutions_as_products(library)
            autocast.autocast_as_on_cpu(library, "AutocastXLA", "xla")
            stack.enter_context(sparse.refusing_sparse_tensors(library, "XLA"))
            experts.route_on_device(library, "AutogradXLA", torch_private.is_lazy)
            guard.guard_operators(library)
        yield


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """torch_xla's keeps a biased running variance, gives wrong gradients in eval mode, and rejects mixed dtypes."""
    # With channels last, the reductions run over the layout that convolutions produce.
    channels_last = x.movedim(1, -1)
    rows = channels_last.reshape(-1, x.shape[1]).to(torch.promote_types(x.dtype, torch.float32))
    if training:
        mean = rows.sum(0) / len(rows)
        # `drift` is zero. The mean's gradient goes through it by channel, which saves two passes over the rows.
        centred, drift = rows - mean.detach(), mean - mean.detach()
        variance = (centred * centred).sum(0) / len(rows) - drift * drift
        if running_mean is not None and running_var is not None:
            with torch.no_grad():
                running_mean.copy_(running_mean + momentum * (mean - running_mean))
                running_var.copy_(running_var + momentum * (variance * (len(rows) / (len(rows) - 1)) - running_var))
    elif running_mean is None or running_var is None:
        raise RuntimeError("Batch norm needs running_mean and running_var in evaluation mode.")
    else:
        centred, drift = rows - running_mean, rows.new_zeros(x.shape[1])
        variance = running_var.to(rows.dtype)
    scale = torch.rsqrt(variance + eps)
    scale = scale if weight is None else scale * weight
    result = (centred * scale + ((0 if bias is None else bias) - drift * scale)).to(x.dtype)
    # The clone is free, and spares in-place operations on the result from being written back through a view.
    return result.view(channels_last.shape).movedim(-1, 1).clone(memory_format=torch.contiguous_format)


def _set_without_freezing(library: torch.library.Library) -> None:
    """After torch's own `set_`, a lazy tensor can never be changed again. Parametrizations call it on a weight."""
    stock = torch.library.get_kernel("aten::set_.source_Tensor", "AutogradXLA")

    def set_(keys: Any, target: Tensor, source: Tensor) -> Any:
        if torch.is_grad_enabled() and (target.requires_grad or source.requires_grad):
            return stock.call_boxed(keys, target, source)
        target.data = source
        torch.autograd.graph.increment_version(target)
        return target

    library.impl("set_.source_Tensor", set_, "AutogradXLA", with_keyset=True)


def _fill_masks_in_place(library: torch.library.Library) -> None:
    """Give `x[mask] = number` a fixed shape. torch_xla compiles anew for each count of true elements."""
    stock = torch.library.get_kernel("aten::index_put_", "AutogradXLA")

    def index_put_(keys: Any, target: Tensor, indices: Any, value: Tensor, accumulate: bool = False) -> Any:
        mask = indices[0] if len(indices) == 1 else None
        is_mask = mask is not None and mask.dtype == torch.bool and mask.shape == target.shape[: mask.dim()]
        if mask is None or not is_mask or value.dim() > 0 or accumulate:
            return stock.call_boxed(keys, target, indices, value, accumulate)
        mask = mask.to(target.device).view(*mask.shape, *[1] * (target.dim() - mask.dim()))
        return target.copy_(torch.where(mask, value.to(target.device, target.dtype), target))

    library.impl("index_put_", index_put_, "AutogradXLA", with_keyset=True)
