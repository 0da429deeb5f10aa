"""The engine for a device that torch drives itself, operator by operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparkgap.engines.base import Engine, Layout


class EagerEngine(Engine):
    def __init__(self, device: torch.device, vendor: Any) -> None:
        """`vendor` has what torch cannot do for every device: `flush`, `random_state` and `set_random_state`."""
        self.device, self._vendor = device, vendor

    def upload(self, tensors: Sequence[Tensor], layouts: Sequence[Layout] = ()) -> list[Tensor]:
        return [_detached(tensor).to(self.device) for tensor in tensors]

    def download(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [_detached(tensor).cpu() for tensor in tensors]

    def flush(self) -> None:
        self._vendor.flush()

    def random_state(self) -> Tensor:
        return self._vendor.random_state()

    def set_random_state(self, state: Tensor | None) -> None:
        if state is not None:
            self._vendor.set_random_state(state)


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor
