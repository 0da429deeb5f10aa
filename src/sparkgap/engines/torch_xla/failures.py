"""A program that fails leaves its results without buffers, and torch_xla ends the process at the first use of one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from torch import Tensor

from sparkgap.engines.base import DeviceLost
from sparkgap.engines.torch_xla import living, private

_cause: str | None = None
"""The message of the last failure, for as long as tensors may be without buffers."""
_guards = ExitStack()


def noted(error: RuntimeError) -> DeviceLost:
    """Remember a failure, and return the error to raise for it."""
    global _cause
    if not isinstance(error, DeviceLost):
        _cause = str(error).strip()
    return DeviceLost.after(str(_cause))


def wait() -> None:
    """Wait for the launches under way. torch_xla reports a failure once, to whoever needs the device next."""
    try:
        private.graphs.wait_for_device()
    except RuntimeError as error:
        raise noted(error) from error


def is_lost(tensors: Sequence[Tensor]) -> bool:
    if _cause is None:
        return False
    wait()
    return private.graphs.lacks_data(tensors)


def refuse_lost(tensors: Sequence[Tensor]) -> None:
    if is_lost(tensors):
        raise DeviceLost.after(str(_cause))


@contextmanager
def outlasting(guards: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """Hold `guards` in the block, and beyond it while the user has lost tensors, so that reading one only raises."""
    _forget_if_over()
    with guards():
        try:
            yield
        finally:
            _forget_if_over()
            if _cause is not None:
                _guards.enter_context(guards())


def _forget_if_over() -> None:
    global _cause
    if _cause is not None and not private.graphs.lacks_data(living.tensors()):
        _cause = None
        _guards.close()
