"""Notice a step that keeps compiling, and say what makes it do so."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from sparkgap.replay.capture import shapes
from sparkgap.report.record import Report, Unreplayable

_WARM_UP, _WINDOW, _TOO_MANY = 2, 7, 6
"""So the tenth batch is the first that can raise the alarm."""


class Churn:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._before = (report.compiles, report.compile_seconds)
        self._batches = 0
        self._seconds: deque[float] = deque(maxlen=_WINDOW)
        self._unexplained: deque[bool] = deque(maxlen=_WINDOW)
        self._had_new_shape = False
        self._hidden = shapes.Shapes()

    def next_batch(self, is_new_shape: bool) -> bool:
        """Returns whether the batch before has compiled."""
        now = (self._report.compiles, self._report.compile_seconds)
        has_compiled = now[0] > self._before[0]
        if self._batches > _WARM_UP:
            self._seconds.append(now[1] - self._before[1])
            self._unexplained.append(has_compiled and not self._had_new_shape)
        self._before, self._had_new_shape = now, is_new_shape
        self._batches += 1
        return has_compiled

    def cost(self) -> str:
        return f"Compiling takes {sum(self._seconds) / max(1, len(self._seconds)):.2f} s a step"

    def culprit(self, arguments: Mapping[str, Any], suspect: Unreplayable | None) -> Unreplayable | None:
        """Call it after each batch that has compiled. It knows of causes other than the tensors among `arguments`."""
        self._hidden.add_within_objects(arguments)
        if sum(self._unexplained) < _TOO_MANY:
            return None
        if cause := self._hidden.most_varied():
            cause.remedy = "Pad batches to a few sizes, as sparkgap's example for torch_geometric does."
            return cause
        return suspect or Unreplayable(
            "compiles again and again", remedy="Pass debug=True to the strategy to see where."
        )
