"""Temporary changes to the state of the process."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

script_runner: list[str] = []
"""The interpreter's arguments before the script, for further processes of a job that `sparkgap run` has started."""


@contextmanager
def variable(name: str, value: str) -> Iterator[None]:
    """Set a variable, and afterwards put back the user's value or its absence."""
    previous = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if previous is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = previous


def shared(change: Callable[[], AbstractContextManager[None]]) -> Callable[[], AbstractContextManager[None]]:
    """Let several users, which may leave in any order, hold one change. The last to leave undoes it."""
    users, undo = 0, ExitStack()

    @contextmanager
    def hold() -> Iterator[None]:
        nonlocal users
        if users == 0:
            undo.enter_context(change())
        users += 1
        try:
            yield
        finally:
            users -= 1
            if users == 0:
                undo.close()

    return hold


def trim_heap() -> None:
    """Return freed memory to the system, where the C library can."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
