"""The private names of `torch.save`."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor


def legacy_files_from_the_host(device_type: str) -> AbstractContextManager[Any]:
    """Have a file in the legacy format hold the device's tensors as the CPU's.

    Its data comes last, so loading would copy each tensor to the device while it is still empty.
    """
    stock_save, stock_reduce = torch.serialization._legacy_save, Tensor._reduce_ex_internal

    def reduce(tensor: Tensor, protocol: int) -> Any:
        return stock_reduce(host_copy(tensor) if tensor.device.type == device_type else tensor, protocol)

    def save(*args: Any) -> None:
        with mock.patch.object(Tensor, "_reduce_ex_internal", reduce):
            stock_save(*args)

    return mock.patch.object(torch.serialization, "_legacy_save", save)


def host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().requires_grad_(tensor.requires_grad)
