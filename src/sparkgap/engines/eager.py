"""The engine for a device that torch drives itself, operator by operator."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor


class Vendor(Protocol):
    """What torch cannot do for every device."""

    def flush(self) -> None: ...
    def random_state(self) -> Tensor: ...
    def set_random_state(self, state: Tensor) -> None: ...


class EagerEngine:
    def __init__(self, device: torch.device, vendor: Vendor) -> None:
        self.device, self._vendor = device, vendor

    def upload(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.detach().to(self.device) for tensor in tensors]

    def upload_like(self, tensors: Sequence[Tensor], model: Tensor) -> list[Tensor]:
        return self.upload(tensors)

    def download(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.detach().cpu() for tensor in tensors]

    def cut(self) -> None:
        self._vendor.flush()

    def random_state(self) -> Tensor:
        return self._vendor.random_state()

    def set_random_state(self, state: Tensor) -> None:
        self._vendor.set_random_state(state)
