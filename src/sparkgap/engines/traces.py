"""Names in the trace that an engine's library records."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

Label = Callable[[str], AbstractContextManager[Any]]

label: Label = nullcontext
"""Makes a block a span of the trace, if one is being recorded."""


def program(name: str) -> AbstractContextManager[Any]:
    return label(f"[Program]{name}")


@contextmanager
def labelling(with_library: Label) -> Iterator[None]:
    global label
    if label is not nullcontext:
        raise RuntimeError("Another XLAProfiler is recording, and a process has room for one. End that one first.")
    label = with_library
    try:
        yield
    finally:
        label = nullcontext
