"""A lazy device has one graph for the whole process, so the user's threads take turns at it."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ParamSpec, TypeVar
from unittest import mock

import torch

_P = ParamSpec("_P")
_T = TypeVar("_T")

turn = threading.RLock()


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def starting_within(block: Callable[[], AbstractContextManager[Any]]) -> AbstractContextManager[Any]:
    """Have each thread that starts meanwhile do all its work within a block. Each has its own state in torch."""
    stock = threading.Thread.start

    @functools.wraps(stock)
    def start(thread: threading.Thread) -> None:
        run = thread.run

        def run_within() -> None:
            del thread.run
            with block():
                run()

        if thread.ident is None:
            thread.run = run_within  # type: ignore[method-assign]
        stock(thread)

    return mock.patch.object(threading.Thread, "start", start)


def in_turn(function: Callable[_P, _T]) -> Callable[_P, _T]:
    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        with turn:
            return function(*args, **kwargs)

    return call


@contextmanager
def turn_with_backward() -> Iterator[None]:
    """For a block that may differentiate. Autograd's own thread for the device would wait for its turn for ever."""
    with turn, torch.autograd.set_multithreading_enabled(False):
        yield
