"""Something that one thread at a time may use."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class OneThread:
    """A thread may hold it several times. One that has ended holds it no longer."""

    def __init__(self, refusal: str) -> None:
        """`refusal` is the error for a second thread, with `{}` for the name of the first."""
        self._refusal = refusal
        self._holders: list[threading.Thread] = []
        self._lock = threading.RLock()  # The garbage collector may end a hold at any time.

    @contextmanager
    def held(self) -> Iterator[None]:
        thread = threading.current_thread()
        if self._other_holder():
            gc.collect()  # Its run may have been dropped.
        with self._lock:
            if holder := self._other_holder():
                raise RuntimeError(self._refusal.format(repr(holder.name)))
            self._holders.append(thread)
        try:
            yield
        finally:
            with self._lock:
                self._holders.remove(thread)

    def _other_holder(self) -> threading.Thread | None:
        others = set(self._holders) - {threading.current_thread()}
        return next(filter(threading.Thread.is_alive, others), None)
