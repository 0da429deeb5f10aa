"""Tie the device's random numbers to torch's own generator."""

import hashlib
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch_xla
import torch_xla.core.xla_model as xm

from sparkgap.engines.torch_xla import private


class Seeds:
    """Derives each graph's seed from the state of the host's generator, which advances only if the seed was used.

    So `seed_everything`, `torch.manual_seed` and a restored generator all act on the device, and a model that draws
    nothing shuffles its data exactly as it does on the CPU.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = str(device)
        self._given: int | None = None

    def settle(self) -> None:
        """Account for what lazy operations have drawn. Call it before anything else moves the device's seed."""
        if self._given is not None and xm.get_rng_state(self._device) != self._given:
            _advance()
        self._given = None

    def renew(self, generator: torch.Generator = torch.default_generator) -> None:
        """Seed the lazy operations that follow."""
        self._given = _peek(generator)
        xm.set_rng_state(self._given, self._device)

    def distance(self, seed: torch.Tensor) -> int:
        """Count the random operations of this graph that come before the position `seed`."""
        position, current, count = int(seed) % 2**64, self._given or 0, 0
        end = xm.get_rng_state(self._device)
        while current != position:
            if current == end:
                raise RuntimeError("the device's seed was set within the step")
            current, count = private.graphs.next_seed(current), count + 1
        return count

    def foresee(self, draws: Sequence[int]) -> list[torch.Tensor]:
        """Return the seeds that a program would now get. It needs one for each distance in `draws`."""
        positions = [_peek(torch.default_generator)] if draws else []
        for _ in range(max(draws, default=0)):
            positions.append(private.graphs.next_seed(positions[-1]))
        return [torch.from_numpy(np.array(positions[count], dtype=np.uint64).view(np.int64)) for count in draws]

    def draw(self, draws: Sequence[int]) -> list[torch.Tensor]:
        """Return the seeds for one run of a compiled program."""
        self.settle()
        seeds = self.foresee(draws)
        _advance()
        self.renew()
        return seeds


_by_device: dict[torch.device, Seeds] = {}


def of(device: torch.device) -> Seeds:
    """A device has one seed, however many runs use it."""
    return _by_device.setdefault(device, Seeds(device))


def restart_all(seed: int) -> None:
    for seeds in _by_device.values():
        seeds.renew(torch.Generator().manual_seed(seed))


def offering_device_module() -> AbstractContextManager[Any]:
    """Provide the `torch.xla` through which `torch.utils.checkpoint` repeats the random numbers of a region."""
    module = SimpleNamespace(
        _initialized=True,
        device=lambda _: nullcontext(),
        synchronize=lambda _=None: torch_xla.sync(wait=True, reset_scope=False),
        get_rng_state=lambda _=None: xm.get_rng_state(),
        set_rng_state=lambda state, _=None: xm.set_rng_state(state),
    )
    return nullcontext() if hasattr(torch, "xla") else mock.patch.object(torch, "xla", module, create=True)


def _peek(generator: torch.Generator) -> int:
    digest = hashlib.blake2b(generator.get_state().numpy().data, digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def _advance() -> None:
    torch.rand((), dtype=torch.float32, device="cpu")
