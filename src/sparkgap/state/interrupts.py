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

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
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
        if self not in _holds and make_handlers_patient():
            _holds.add(self)

    def release(self, deliver: bool = True) -> None:
        if self not in _holds:
            return
        _holds.remove(self)
        if not deliver:
            _waiting.clear()
        while _waiting and not _holds:
            number = max(_waiting, key=_SIGNALS.index)  # Ctrl-C comes last, as it raises.
            _waiting.pop(number)(number, None)


@shared
@contextmanager
def restoring_handlers() -> Iterator[None]:
    """For a run, at whose end each signal gets back the handler that was wrapped."""
    try:
        yield
    finally:
        _restore()


def _restore() -> None:
    _holds.clear()
    _waiting.clear()
    for number in _SIGNALS if _is_main_thread() else ():
        if type(handler := _handler_of(number)) is _Patient:
            signal.signal(number, handler.stock)


os.register_at_fork(after_in_child=_restore)  # A process that a step has forked never sees that step end.


class _Patient:
    def __init__(self, stock: Callable[..., Any]) -> None:
        self.stock = stock

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in _waiting:
            del _waiting[number]
            _holds.clear()
            self.stock(number, frame)
        elif _holds:
            _waiting[number] = self.stock
        elif number != signal.SIGINT and frame and _is_halfway(frame):
            retry = threading.Timer(_RETRY_SECONDS, signal.pthread_kill, (threading.get_ident(), number))
            retry.daemon = True
            retry.start()
        else:
            self.stock(number, frame)


def make_handlers_patient() -> bool:
    """Lightning, a notebook or the user may have set others since. Returns whether this thread gets the signals."""
    if not _is_main_thread():
        return False
    for number in _SIGNALS:
        if callable(handler := _handler_of(number)) and type(handler) is not _Patient:
            signal.signal(number, _Patient(handler))
    return True


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _is_halfway(frame: FrameType) -> bool:
    return any(each.f_code.co_filename.startswith(_HALFWAY) for each, _ in traceback.walk_stack(frame))
