"""What happens to a device over one run, from its start to its teardown, under Trainer and Fabric alike."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from sparkgap.core import torch_modules
from sparkgap.engines.base import ReplayEngine
from sparkgap.engines.lazy import generators
from sparkgap.report.record import Report
from sparkgap.report.watch import Watch
from sparkgap.state import map_location
from sparkgap.state.interrupts import HeldInterrupt, restoring_handlers

from .namespace import FOLDERS, rank_zero_info
from .topology.base import Topology

if TYPE_CHECKING:
    from sparkgap.replay.session import Session

_T = TypeVar("_T")


class Run:
    session: "Session | None" = None
    """Set if the engine can replay."""
    has_saved = False

    def __init__(self, topology: Topology, cleanup: ExitStack, report: Report, replay: bool | str, debug: bool) -> None:
        """Start the devices. What is entered on `cleanup` lasts until the end of the run."""
        self.topology, self.cleanup = topology, cleanup
        cleanup.enter_context(topology.backend.claimed())
        self.engine: Any = topology.start()
        cleanup.enter_context(restoring_handlers())
        cleanup.enter_context(torch_modules.as_on_cpu())
        cleanup.enter_context(map_location.through_the_host())
        if not isinstance(self.engine, ReplayEngine):
            cleanup.enter_context(self.engine.activated())
            return
        from sparkgap.replay.capture.dynamo import other_compilers
        from sparkgap.replay.clipper import Clipper
        from sparkgap.replay.session import Session  # This loads Dynamo's private modules.

        watch = Watch(report, self.engine, FOLDERS, rank_zero_info)
        cleanup.enter_context(self.engine.activated(debug, watch.note_host_read))
        self.session = Session(self.engine, watch, replay, topology.averaging)
        cleanup.callback(self.session.release)
        if self.engine.is_lazy:
            cleanup.enter_context(other_compilers.passed_over())
            cleanup.enter_context(generators.on_host())
        if self.session.pieces and self.engine.is_lazy:
            cleanup.enter_context(Clipper(self.engine, watch).installed())
        cleanup.callback(watch.update)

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

        def when_ready() -> None:
            self.topology.check_gradients()
            interrupt.hold()

        try:
            result = step(when_ready)
            self.engine.flush()
        finally:
            interrupt.release()
        return result
