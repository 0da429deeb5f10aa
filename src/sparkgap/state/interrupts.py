"""Keep Ctrl-C from landing in the middle of a step, when the old weights are gone and the new ones are not in place."""

import signal
import threading
from types import FrameType
from typing import Any


class HeldInterrupt:
    """Between `hold` and `release`, a first Ctrl-C waits. A second one takes effect at once."""

    def __init__(self) -> None:
        self._previous: Any = None
        self._is_waiting = False

    def hold(self) -> None:
        if self._previous is None and threading.current_thread() is threading.main_thread():
            previous = signal.getsignal(signal.SIGINT)
            if callable(previous):
                self._previous = previous
                signal.signal(signal.SIGINT, self._receive)

    def release(self, deliver: bool = True) -> None:
        previous, self._previous = self._previous, None
        if previous is None:
            return
        newer = signal.signal(signal.SIGINT, previous)
        if newer != self._receive:
            signal.signal(signal.SIGINT, newer)
        was_waiting, self._is_waiting = self._is_waiting, False
        if was_waiting and deliver:
            previous(signal.SIGINT, None)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._is_waiting:
            self.release()
        elif self._previous is None:  # Someone saved this handler during a hold, and has put it back since.
            signal.default_int_handler(number, frame)
        else:
            self._is_waiting = True
