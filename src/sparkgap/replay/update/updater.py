"""Step an optimizer whose gradients are in `.grad`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from torch.optim import Optimizer

from sparkgap.engines.base import Runtime
from sparkgap.replay.programs import Engine
from sparkgap.replay.update.optimizers import Planner, check_known
from sparkgap.report.record import Unreplayable
from sparkgap.report.watch import Watch


class Updater:
    def __init__(self, runtime: Runtime, watch: Watch) -> None:
        self.planner = Planner(runtime)
        self._engine = Engine(runtime, nullcontext, watch)

    def step(self, optimizer: Optimizer, replay: bool) -> Unreplayable | None:
        """Update by our rule, which a schedule cannot make compile again. Returns the cause if it took torch's own."""
        with_grad = {id(p) for group in optimizer.param_groups for p in group["params"] if p.grad is not None}
        try:
            check_known(optimizer)
            self._engine.update(self.planner.plan(optimizer, with_grad), replay)
        except Unreplayable as cause:
            with unfused(optimizer):
                optimizer.step()
            return cause.fresh()
        return None

    def release(self) -> None:
        self.planner.release()
        self._engine.release()


@contextmanager
def unfused(optimizer: Optimizer) -> Iterator[None]:
    """Step with the plain implementation: XLA has no fused kernels, and fuses the plain operations by itself."""
    groups = [group for group in getattr(optimizer, "param_groups", ()) if group.get("fused")]
    for group in groups:
        group["fused"] = False
    try:
        yield
    finally:
        for group in groups:
            group["fused"] = True
