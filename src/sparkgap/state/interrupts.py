"""Keep signals from landing amid a step, when the old weights are gone and the new ones are not in place.

Besides Ctrl-C, these are the signals whose handlers save a checkpoint, as Lightning's does to requeue under SLURM.
"""

import importlib
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from sparkgap.core import locations
from sparkgap.core.environment import shared
from sparkgap.core.threads import is_main_thread

_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGTERM, signal.SIGINT)
"""In the order of their delivery. The last are likeliest to raise."""
_HALFWAY = tuple(os.path.join(locations.OURS, folder, "") for folder in ("core", "engines", "replay", "state"))
"""Code that a handler must not interrupt between steps either. Tensors may be stand-ins there, or on their way."""
_RETRY_SECONDS = 0.005
_handler_of = importlib.import_module("_signal").getsignal
"""The public one formats each handler for an error that it then drops, which every step would feel."""

_holds: set["HeldInterrupt"] = set()
_waiting: dict[int, Callable[..., Any]] = {}


class HeldInterrupt:
    """Between `hold` and `release`, signals wait. Only a second Ctrl-C takes effect at once."""

    def hold(self) -> None:
        if self not in _holds and is_main_thread():
            _make_handlers_patient()
            _holds.add(self)

    def release(self, deliver: bool = True) -> None:
        if self in _holds:
            _holds.remove(self)
            if not deliver:
                _waiting.clear()
            _deliver()


def between_calls() -> None:
    """For a loop without marked steps, whose time may go almost wholly into our code."""
    if is_main_thread():
        _make_handlers_patient()
        _deliver()


@shared
@contextmanager
def restoring_handlers() -> Iterator[None]:
    """For a run, at whose end each signal gets back the handler that was wrapped."""
    try:
        yield
    finally:
        _restore()


class _Patient:
    def __init__(self, stock: Callable[..., Any]) -> None:
        self.stock = stock

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and _waiting.pop(number, None) is not None:
            _holds.clear()
            self.stock(number, frame)
        elif _holds:
            _waiting[number] = self.stock
        elif frame and _is_halfway(frame):
            _waiting[number] = self.stock
            threading.Timer(_RETRY_SECONDS, _send_again, (number, threading.get_ident())).start()
        else:
            self.stock(number, frame)


def _make_handlers_patient() -> None:
    """Lightning, a notebook or the user may have set others since."""
    for number in _SIGNALS:
        if callable(handler := _handler_of(number)) and type(handler) is not _Patient:
            signal.signal(number, _Patient(handler))


def _restore() -> None:
    _holds.clear()
    for number in _SIGNALS if is_main_thread() else ():
        if type(handler := _handler_of(number)) is _Patient:
            signal.signal(number, handler.stock)


def _deliver() -> None:
    due = [(number, _waiting.pop(number, None)) for number in _SIGNALS] if _waiting and not _holds else []
    for number, handler in due:
        if handler is not None:
            handler(number, None)


def _send_again(number: int, thread: int) -> None:
    if _waiting.pop(number, None) is not None:
        signal.pthread_kill(thread, number)


def _is_halfway(frame: FrameType) -> bool:
    return any(each.f_code.co_filename.startswith(_HALFWAY) for each, _ in traceback.walk_stack(frame))


# A process that a step has forked never sees that step end.
os.register_at_fork(after_in_child=_restore)
os.register_at_fork(after_in_child=_waiting.clear)
