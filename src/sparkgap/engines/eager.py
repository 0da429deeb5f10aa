"""The engine for a device that torch drives itself, operator by operator."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from sparkgap.engines.base import Engine, Layout


class Vendor(Protocol):
    """What torch cannot do for every device."""

    def flush(self) -> None: ...
    def random_state(self) -> Tensor: ...
    def set_random_state(self, state: Tensor) -> None: ...


class EagerEngine(Engine):
    def __init__(self, device: torch.device, vendor: Vendor) -> None:
        self.device, self._vendor = device, vendor

    def upload(self, tensors: Sequence[Tensor], layouts: Sequence[Layout] = ()) -> list[Tensor]:
        return [tensor.detach().to(self.device) for tensor in tensors]

    def download(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.detach().cpu() for tensor in tensors]

    def flush(self) -> None:
        self._vendor.flush()

    def random_state(self) -> Tensor:
        return self._vendor.random_state()

    def set_random_state(self, state: Tensor | None) -> None:
        if state is not None:
            self._vendor.set_random_state(state)
