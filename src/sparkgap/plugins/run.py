"""What happens to a device over one run, from its start to its teardown, under Trainer and Fabric alike."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from sparkgap.engines.base import Device
from sparkgap.report.record import Report
from sparkgap.report.watch import Watch
from sparkgap.state.interrupts import HeldInterrupt

from .namespace import FOLDERS, rank_zero_info

if TYPE_CHECKING:
    from sparkgap.replay.session import Session

_T = TypeVar("_T")


class Run:
    session: "Session | None" = None
    """Set if the engine can replay."""
    has_saved = False

    def __init__(self, start: Callable[[], Device], cleanup: ExitStack) -> None:
        """What is entered on `cleanup` lasts until the end of the run."""
        self.cleanup = cleanup
        self.engine: Any = start()

    def activate(self, report: Report, replay: bool | str, debug: bool) -> None:
        from sparkgap.replay.session import Session  # This loads Dynamo's private modules.

        watch = Watch(report, self.engine, FOLDERS, rank_zero_info)
        self.cleanup.enter_context(self.engine.activated(debug, watch.note_host_read))
        self.session = Session(self.engine, watch, replay)
        self.cleanup.callback(self.session.release)
        self.cleanup.callback(watch.update)

    @contextmanager
    def blaming(self, cause: str) -> Iterator[None]:
        """Name the cause of what the block compiles."""
        if self.session:
            self.session.watch.settle_between_steps()
        yield
        if self.session:
            self.session.watch.settle(cause)

    def update(self, step: Callable[[Callable[[], None]], _T]) -> _T:
        """Call an optimizer's own `step`, which calls its argument once the gradients are ready. Ctrl-C then waits."""
        interrupt = HeldInterrupt()
        try:
            result = step(interrupt.hold)
            self.engine.cut()
        finally:
            interrupt.release()
        return result
