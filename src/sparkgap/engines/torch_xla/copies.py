"""Copies on the device and to the host."""

from typing import Any

import torch
from torch import Tensor

from sparkgap.engines import host
from sparkgap.engines.torch_xla import private, reads


def separate_copies(library: torch.library.Library) -> None:
    """Give every copy a buffer of its own.

    torch_xla lets `a.copy_(b)` and `b.to(copy=True)` share b's buffer. The next in-place update of either tensor
    donates that buffer, which deletes the other. Passing the source through a reshape makes the copy a computation.
    """
    stock_copy = torch.library.get_kernel("aten::copy", "XLA")
    stock_to_copy = torch.library.get_kernel("aten::_to_copy", "XLA")

    def copy(keys: Any, target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
        if source.device.type == "xla" and target.is_cpu:
            return target.copy_(reads.read(source))
        reads.expect()  # This is the one operation that changes a tensor and keeps its id.
        if source.device.type == target.device.type == "xla":
            source = torch.view_copy(source, source.shape)
            if private.runtime.is_spmd():  # torch_xla's would mix up the two layouts. Here the target keeps its own.
                return torch.expand_copy(source.to(target.dtype), target.shape)
        elif private.runtime.is_spmd() and target.device.type == "xla":
            target = target.clone()  # The copy leaves work behind, which the runtime notices only by a new tensor.
        return stock_copy.call_boxed(keys, target, source, non_blocking)

    def to_copy(keys: Any, source: Tensor, **options: Any) -> Any:
        stays = source.device.type == (options.get("device") or source.device).type == "xla"
        if (options.get("dtype") or source.dtype) == torch.complex32:
            raise NotImplementedError(
                host.refusal(torch.ops.aten._to_copy.default, "cannot make complex32 on XLA. Use complex64.")
            )
        if stays and options.get("dtype") in (None, source.dtype):
            source = torch.view_copy(source, source.shape)
        elif source.device.type == "xla" and not stays:
            # A tensor that has not been uploaded yet hands out its own data.
            return reads.read(source).to(options["device"], options.get("dtype"), copy=True)
        return stock_to_copy.call_boxed(keys, source, **options)

    library.impl("copy", copy, "XLA", with_keyset=True)
    library.impl("_to_copy", to_copy, "XLA", with_keyset=True)
