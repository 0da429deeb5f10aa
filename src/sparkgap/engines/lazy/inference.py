"""During a run, `torch.inference_mode` means `no_grad`, which gives the same values.

It skips the kernels above autograd, where indices are checked, and torch_xla's tensors fail under it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sparkgap.core import torch_private
from sparkgap.core.environment import shared

_never_left: list[Any] = []


class _NoGrad(torch_private.InferenceMode):
    """torch's own guard restores autograd's state, also when it is only freed, which Dynamo relies on."""

    def __init__(self, mode: bool) -> None:
        super().__init__(False)
        self._has_grad = not mode

    def __enter__(self) -> None:
        has_threads = torch.autograd.is_multithreading_enabled()
        super().__enter__()
        torch.set_grad_enabled(self._has_grad)
        torch.autograd.set_multithreading_enabled(has_threads)


as_no_grad = shared(lambda: torch_private.replacing_inference_mode(_NoGrad))


@contextmanager
def autograd_state() -> Iterator[None]:
    """Suspend an inference mode that this thread is in, and keep backward passes on this thread.

    Autograd sizes its device queues at a process's first backward pass, and has none for XLA if that came before XLA
    started. On the calling thread it needs none.
    """
    if not torch.is_inference_mode_enabled():
        with torch.autograd.set_multithreading_enabled(False):
            yield
        return
    suspension = _NoGrad(not torch.is_grad_enabled())
    suspension.__enter__()
    torch.autograd.set_multithreading_enabled(False)
    try:
        yield
    finally:
        # A Fabric outlives the user's block, whose end resets this flag too. Leaving then, or freeing the object,
        # would turn inference mode on for good.
        if torch.autograd.is_multithreading_enabled():
            _never_left.append(suspension)
        else:
            suspension.__exit__(None, None, None)
