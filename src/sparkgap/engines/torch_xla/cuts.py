"""Make every cut safe, also one that the user asks torch_xla for."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch_xla

from sparkgap.core.threads import turn
from sparkgap.engines.torch_xla import failures, keys, private


@contextmanager
def guarded() -> Iterator[None]:
    with turn, _checked():
        yield


@contextmanager
def _checked() -> Iterator[None]:
    device = torch_xla.device()
    if not private.graphs.has_work(device):
        failures.wait()
        yield
        return
    try:
        outputs = keys.waiting(device)
        failures.wait()
        if failures.is_lost(outputs):
            _salvage([tensor for tensor in outputs if not failures.is_lost([tensor])], device)
            outputs = []
        with keys.keyed(outputs):
            yield
    except RuntimeError as error:
        private.graphs.discard_pending(device)  # Every later cut would fail at the same work.
        raise failures.noted(error) from error


def _salvage(sound: list[torch.Tensor], device: torch.device) -> None:
    """Work on lost tensors is lost too, and must not stop the rest, which may belong to a new run."""
    with keys.keyed(sound):
        private.graphs.wait_for_launches(sound)  # This computes them, and donates no buffer.
    private.graphs.discard_pending(device)
