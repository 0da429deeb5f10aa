"""What all the steps of one run share."""

from sparkgap.engines.base import ReplayEngine
from sparkgap.replay.metrics import HostMetrics
from sparkgap.replay.pieces.runner import Pieces
from sparkgap.replay.updater import Updater
from sparkgap.report.watch import Path, Watch
from sparkgap.state.interrupts import HeldInterrupt


class Session:
    def __init__(self, engine: ReplayEngine, watch: Watch, mode: bool | str) -> None:
        """`mode` is the strategy's `replay=`."""
        self.engine = engine
        self.watch = watch
        self.mode = mode
        self.pieces = Pieces(engine, watch) if mode and engine.runs_programs else None
        self.metrics = HostMetrics(engine)
        self.updater = Updater(engine, watch, self.pieces)
        self.interrupt = HeldInterrupt()

    def slower_path(self) -> Path:
        """How the latest step has run, if not whole."""
        return "pieced" if self.pieces and self.pieces.have_run else "traced"

    def release(self) -> None:
        if self.pieces:
            self.pieces.release()
        self.interrupt.release(deliver=False)
        self.metrics.release()
        self.updater.release()
