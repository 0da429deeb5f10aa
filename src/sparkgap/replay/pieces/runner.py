"""Call a step so that it runs in pieces, and account for what happens between them."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import fx

from sparkgap.core import locations
from sparkgap.core.locations import Frame
from sparkgap.engines.base import ReplayEngine
from sparkgap.replay.capture.dynamo import frames
from sparkgap.replay.pieces import runs
from sparkgap.report.record import Fallback, Unreplayable
from sparkgap.report.watch import Watch

_KEEP_SHAPES = (
    "Keep shapes and slices there fixed, with padding or a mask. What only prepares data can move to a collate_fn."
)


class Pieces:
    """The pieces of all the steps of one run."""

    def __init__(self, engine: ReplayEngine, watch: Watch) -> None:
        self.engine = engine
        self.launches = 0
        """Of pieces, in the whole run."""
        self._watch = watch
        self._frames = frames.Frames(self, watch.framework)
        self._breaks: dict[Frame, Fallback] = {}
        self._graphs: list[list[Callable[..., Any]]] = []
        self._started = self._traced = 0
        self._depth = 0
        self._line: str | None = None
        self._latest: Fallback | None = None
        """The last break that the step has passed."""
        self._first_compile: Fallback | None = None
        self._change: Unreplayable | None = None
        self._since: float | None = None

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not (frames.can_compile() and self.engine.compiles_on_this_thread()):
            return function(*args, **kwargs)
        self._depth += 1
        try:
            return self._frames.call(function, *args, **kwargs)
        finally:
            self._depth -= 1
            if not self._depth:
                self._stop_clock()

    def start_step(self) -> None:
        self._started = self._traced = 0
        self._latest = self._line = self._first_compile = self._change = None

    @property
    def have_run(self) -> bool:
        """Whether the step has run compiled pieces, and more of those than it had to trace."""
        return self._started > 2 * self._traced

    def why_it_compiled(self) -> Unreplayable | None:
        """For the latest step, if it has. Traced work at its end follows the last break."""
        place = self._first_compile or self._latest
        if self._change or not place:
            return self._change
        reason = f"{place.reason}, and what follows " if place.reason else ""
        return Unreplayable(f"{reason}compiles again and again", place.location, _KEEP_SHAPES)

    def of_graph(self, module: fx.GraphModule) -> Callable[..., Any]:
        return runs.in_pieces(module, self)

    def release(self) -> None:
        self._frames.release()
        for holder in self._graphs:  # Dynamo keeps what `compile` returns among a module's globals.
            holder.clear()
        self._graphs.clear()

    # For the frames

    def compile(self, module: fx.GraphModule, end: Fallback | None) -> Callable[..., Any]:
        holder: list[Any] = [self, self.of_graph(module)]
        self._graphs.append(holder)

        def graph(*args: Any) -> Any:
            pieces, function = holder
            pieces._stop_clock()
            results = function(*args)
            pieces.passed(end)
            return results

        return graph

    def changed(self, frame: Frame, cause: Unreplayable) -> None:
        self._change = Unreplayable(cause.reason, "{}:{}".format(*frame), cause.remedy)

    # For the frames and the pieces

    def found(self, stack: Sequence[Frame], cause: Unreplayable) -> Fallback:
        # Dynamo meets a break again in each frame on the way to it.
        if stack[-1] not in self._breaks:
            self._breaks[stack[-1]] = _described(stack, cause)
            self._watch.note_break(self._breaks[stack[-1]])
        return self._breaks[stack[-1]]

    def passed(self, cut: Fallback | None) -> None:
        self._stop_clock()
        if cut:
            self._latest, self._since = cut, time.thread_time()

    @contextmanager
    def compiling(self) -> Iterator[None]:
        self._settle()
        self._since = None
        self._note_compile()
        with self._watch.compiling(f"a piece at {self._line}" if self._line else None):
            yield

    def start_piece(self, location: str | None) -> None:
        if self._since is not None:
            self._stop_clock()
        self._started += 1
        self.launches += 1
        self._line = location

    def note_traced(self, cause: Unreplayable) -> None:
        self._traced += 1
        self.launches -= 1
        if location := cause.location or self._line:
            self._watch.note_break(Fallback(cause.reason, location, cause.remedy))

    def note_on_host(self, cause: Unreplayable) -> None:
        if self._line:
            self._watch.note_break(Fallback(f"{cause.reason}, and is computed on the host", self._line, _KEEP_SHAPES))

    def _stop_clock(self) -> None:
        """Charge the host's work since a break to that break. Waiting for the device and compiling do not count."""
        self._settle()
        if self._since is not None and self._latest:
            self._watch.charge(self._latest, time.thread_time() - self._since)
        self._since = None

    def _settle(self) -> None:
        if self._watch.settle(f"work after {self._latest.location}" if self._latest else "work between pieces"):
            self._since = None
            self._note_compile()

    def _note_compile(self) -> None:
        self._first_compile = self._first_compile or self._latest or (Fallback("", self._line) if self._line else None)


def _described(stack: Sequence[Frame], cause: Unreplayable) -> Fallback:
    """A remedy is of use only in the user's own code."""
    location, library = locations.innermost(stack), locations.library_below(stack)
    if library is None:
        return Fallback(cause.reason, location or "{}:{}".format(*stack[-1]), cause.remedy)
    package, line = library
    if location in (None, line):
        return Fallback(cause.reason, line)
    return Fallback(f"calls {package}, which {cause.reason} ({line})", location or line)
