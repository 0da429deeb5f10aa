"""Step an optimizer whose gradients are in `.grad`."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.optim import Optimizer

from sparkgap.replay.engine import Engine
from sparkgap.replay.optimizers import Planner
from sparkgap.replay.report import Unreplayable


def step_known(optimizer: Optimizer, planner: Planner, engine: Engine, replay: bool) -> Unreplayable | None:
    """Update by our rule, which a schedule cannot make compile again. Returns the cause if it took torch's own."""
    with_grad = {id(p) for group in optimizer.param_groups for p in group["params"] if p.grad is not None}
    try:
        engine.update(planner.plan(optimizer, with_grad), replay)
    except Unreplayable as cause:
        with unfused(optimizer):
            optimizer.step()
        return cause.fresh()
    return None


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
