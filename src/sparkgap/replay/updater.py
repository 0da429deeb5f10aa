"""Step optimizers: within a step's program, as a program of their own, or by their own `step`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from torch import Tensor
from torch.optim import Optimizer

from sparkgap.engines.base import ReplayEngine
from sparkgap.replay.programs import Programs
from sparkgap.replay.update.optimizers import Planner, Update, check_known
from sparkgap.report.record import Unreplayable
from sparkgap.report.watch import Watch


class Updater:
    def __init__(self, engine: ReplayEngine, watch: Watch) -> None:
        self.planner = Planner(engine)
        self._programs = Programs(engine, nullcontext, watch)

    def to_fuse(self, optimizer: Optimizer, learners: Sequence[Tensor]) -> Update | None:
        """Plan an update from gradients that `learners` are about to get. The present ones are dropped for it."""
        try:
            check_known(optimizer)
            update = self.planner.plan(optimizer, set(map(id, learners)))
        except Unreplayable:
            return None
        if not update.parameters:
            return None
        # `zero_grad` comes too late to free their memory, and its profiling and its guard against Dynamo take longer.
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
        return update

    def step(self, optimizer: Optimizer, replay: bool, note: Callable[[Unreplayable], None]) -> bool:
        """Update from `.grad` by our rule, which a schedule cannot make compile again. Returns whether that applied."""
        with_grad = {id(p) for group in optimizer.param_groups for p in group["params"] if p.grad is not None}
        try:
            check_known(optimizer)
            self._programs.update(self.planner.plan(optimizer, with_grad), replay)
        except Unreplayable as cause:
            with unfused(optimizer):
                optimizer.step()
            note(cause)
            return False
        return True

    def release(self) -> None:
        self.planner.release()
        self._programs.release()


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
