"""What all the steps of one run share."""

from sparkgap.engines.base import ReplayEngine
from sparkgap.replay.metrics import HostMetrics
from sparkgap.replay.updater import Updater
from sparkgap.report.watch import Watch
from sparkgap.state.interrupts import HeldInterrupt


class Session:
    def __init__(self, engine: ReplayEngine, watch: Watch, mode: bool | str) -> None:
        """`mode` is the strategy's `replay=`."""
        self.engine = engine
        self.watch = watch
        self.mode = mode
        self.metrics = HostMetrics(engine)
        self.updater = Updater(engine, watch)
        self.interrupt = HeldInterrupt()

    def release(self) -> None:
        self.interrupt.release(deliver=False)
        self.metrics.release()
        self.updater.release()
