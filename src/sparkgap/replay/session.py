"""What all the steps of one run share."""

from sparkgap.cluster.ranks import Averaging
from sparkgap.engines.base import ReplayEngine
from sparkgap.replay.metrics import HostMetrics
from sparkgap.replay.pieces.runner import Pieces
from sparkgap.replay.reduction import Reducer
from sparkgap.replay.updater import Updater
from sparkgap.report.watch import Path, Watch
from sparkgap.state.interrupts import HeldInterrupt


class Session:
    def __init__(self, engine: ReplayEngine, watch: Watch, mode: bool | str, job: Averaging | None = None) -> None:
        """`mode` is the strategy's `replay=`. `job` is given if each of several processes has a device."""
        self.engine = engine
        self.watch = watch
        self.mode = mode
        self.pieces = Pieces(engine, watch) if mode and engine.runs_programs else None
        # A metric syncs through the vendor's collectives, which take no host tensors.
        self.metrics = HostMetrics(engine, may_move=job is None)
        self.updater = Updater(engine, watch, self.pieces)
        self.reducer = Reducer(engine, watch, self.updater, job) if job else None
        self.interrupt = HeldInterrupt()

    def slower_path(self) -> Path:
        """How the latest step has run, if not whole."""
        return "pieced" if self.pieces and self.pieces.have_run else "traced"

    def release(self) -> None:
        if self.pieces:
            self.pieces.release()
        if self.reducer:
            self.reducer.release()
        self.interrupt.release(deliver=False)
        self.metrics.release()
        self.updater.release()
