"""Have the user's threads wait for their turn. Most operators pass through no kernel of ours, where they could."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparkgap.core import trees
from sparkgap.core.environment import shared
from sparkgap.core.threads import in_turn, starting_within, turn_with_backward
from sparkgap.engines.base import names_xla_device

_kept: dict[int, Tensor] = {}
"""What those threads have used. A search for live tensors would revive one that a thread is halfway through freeing."""
_REFERENCES_OF_OURS = 2
_local = threading.local()


@shared
@contextmanager
def taking_turns() -> Iterator[None]:
    """For threads that start within the block, as long as they live. Only a thread itself can enter a mode of torch."""
    try:
        with starting_within(_turns_of_a_thread):
            yield
    finally:
        free_unused()


@contextmanager
def _turns_of_a_thread() -> Iterator[None]:
    with ExitStack() as _local.mode:
        _local.mode.enter_context(_InTurn())
        yield


def is_taking_turns() -> bool:
    """Dynamo can compile nothing on such a thread."""
    return hasattr(_local, "mode")


def stop_taking_turns() -> None:
    if is_taking_turns():
        vars(_local).pop("mode").close()
        torch.autograd.set_multithreading_enabled(False)  # As on the thread that has started the run.


@in_turn
def free_unused() -> None:
    for key in [key for key in _kept if sys.getrefcount(_kept[key]) == _REFERENCES_OF_OURS]:
        del _kept[key]


class _InTurn(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not any(map(_names_the_device, trees.leaves((args, kwargs)))):
            return function(*args, **(kwargs or {}))
        with turn_with_backward():
            result = function(*args, **(kwargs or {}))
            _kept.update({id(each): each for each in trees.tensors_in((args, kwargs, result)) if not each.is_cpu})
            return result


def _names_the_device(value: Any) -> bool:
    return names_xla_device(value.device if isinstance(value, Tensor) else value)
