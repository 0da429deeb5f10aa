"""Which of a step's calls of `torchmetrics.functional` are put off, like those of metric objects.

Most check their inputs in ways that no program can hold. But one may be a loss, so each is traced unless that fails.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torchmetrics.functional

from sparkgap.replay.capture.effects import LATER_REMEDY
from sparkgap.report.record import Unreplayable

MAX_ELEMENTS = 2**20
"""A metric's larger inputs, such as a language model's logits, are reduced on the device instead of being fetched."""
FOLDER = os.path.dirname(torchmetrics.functional.__file__) + os.sep
# The functions on other subjects may run a network.
_SUBJECTS = ("classification", "regression", "retrieval", "clustering", "nominal", "segmentation")
_FILES = tuple(FOLDER + subject + os.sep for subject in _SUBJECTS)

Line = str | None


def is_metric_function(value: Any) -> bool:
    return type(value) is FunctionType and value.__code__.co_filename.startswith(_FILES)


class MetricFunctions:
    """Knows each call by the user's line."""

    def __init__(self) -> None:
        self._put_off: set[Line] = set()
        self._traced: set[Line] = set()
        self._unfinished: set[Line] = set()
        self._guessed: set[Line] | None = None

    def is_put_off(self, line: Line) -> bool:
        if self._guessed is not None and line not in self._traced:
            self._guessed.add(line)
            return True
        return line in self._put_off

    @contextmanager
    def tracing(self, line: Line) -> Iterator[None]:
        self._traced.add(line)
        self._unfinished.add(line)
        yield
        self._unfinished.discard(line)

    def until_captured(self, capture: Callable[[], Any]) -> Any:
        """Each attempt traces the whole model, so the second guesses that the calls after a failed one would fail."""
        self._traced, self._guessed, may_guess = set(), None, True
        while True:
            self._unfinished = set()
            try:
                result = capture()
            except Unreplayable as cause:
                if failed := self._unfinished or self._blamed(cause):
                    self._put_off |= failed
                    self._traced -= failed
                    self._guessed = set() if may_guess else None
                elif self._guessed and cause.remedy == LATER_REMEDY:
                    self._guessed, may_guess = None, False
                else:
                    raise
            else:
                self._put_off |= self._guessed or set()
                return result

    def _blamed(self, cause: Unreplayable) -> set[Line]:
        """For a graph that was refused as a whole. If a library has the step, the cause names no line of the user's."""
        is_within = (cause.location or "").startswith(FOLDER)
        return set(self._traced) if is_within else self._traced & {cause.location}
