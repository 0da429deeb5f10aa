"""Something that one thread at a time may use."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class OneThread:
    """A thread may hold it several times. One that has ended holds it no longer."""

    def __init__(self, refusal: str) -> None:
        """`refusal` is the error for a second thread, with `{}` for the name of the first."""
        self._refusal = refusal
        self._holders: list[threading.Thread] = []
        self._lock = threading.Lock()

    @contextmanager
    def held(self) -> Iterator[None]:
        thread = threading.current_thread()
        with self._lock:
            for holder in self._holders:
                if holder is not thread and holder.is_alive():
                    raise RuntimeError(self._refusal.format(repr(holder.name)))
            self._holders.append(thread)
        try:
            yield
        finally:
            with self._lock:
                self._holders.remove(thread)
