"""The guard of a device added from Python. Autograd asks it for its type in C++ where an error ends the process.

Two errors can come there: one that a gradient's hook has raised and that is still on its way out, and Ctrl-C.
"""

import ctypes
import functools
import inspect
import signal
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from sparkgap.core.threads import is_main_thread

_C: Any = torch._C
_TYPE = _C._autograd.DeviceType.PrivateUse1
_RETRY_SECONDS = 0.001
_raise_pending = ctypes.pythonapi.PyErr_Occurred
"""ctypes raises whichever error it finds set after a call of Python's own API."""
_taken: list[BaseException] = []
_is_asked = False


def make() -> Any:
    """Once for a process."""
    autograd: Any = torch.autograd
    autograd._engine_run_backward = _raising_what_was_taken(autograd._engine_run_backward)
    return type("Guard", (_C._acc.DeviceGuard,), {"type_": property(_on_question)})()


def protect_from_ctrl_c() -> None:
    """Replace Python's own handler, which a notebook puts back for each cell, with one that waits for the answer."""
    if is_main_thread() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _on_ctrl_c)


def _on_question(_: Any) -> Callable[[], Any]:
    """Between this look-up of the method and its call, pybind11 runs the handlers of signals."""
    global _is_asked
    try:
        _raise_pending()
    except BaseException as error:
        _taken.append(error)
    _is_asked = True
    return _answer


def _answer() -> Any:
    global _is_asked
    _is_asked = False
    return _TYPE


def _on_ctrl_c(number: int, frame: FrameType | None) -> None:
    running = {each.f_code for each, _ in traceback.walk_stack(inspect.currentframe())}
    if _is_asked or running & {_on_question.__code__, _answer.__code__}:
        threading.Timer(_RETRY_SECONDS, signal.pthread_kill, (threading.get_ident(), number)).start()
    else:
        signal.default_int_handler(number, frame)


def _raising_what_was_taken(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run_backward)
    def run(*args: Any, **kwargs: Any) -> Any:
        _taken.clear()
        try:
            with torch.autograd.set_multithreading_enabled(False):  # Autograd has no thread for the device.
                return run_backward(*args, **kwargs)
        except Exception:
            if not _taken:
                raise
        raise _taken.pop()

    return run
