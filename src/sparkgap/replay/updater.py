"""Step optimizers: within a step's program, as a program of their own, or by their own `step`."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from sparkgap.engines.base import ReplayEngine
from sparkgap.replay.own_step import OwnStep
from sparkgap.replay.pieces.runner import Pieces
from sparkgap.replay.programs import Programs
from sparkgap.replay.update.gathering import Update
from sparkgap.replay.update.optimizers import Planner, check_known, check_ruled, ruled_class
from sparkgap.report.record import Unreplayable
from sparkgap.report.watch import Watch


class Updater:
    def __init__(self, engine: ReplayEngine, watch: Watch, pieces: Pieces | None) -> None:
        self.planner = Planner(engine)
        self._is_lazy = engine.is_lazy
        self._programs = Programs(engine, nullcontext, watch)
        self._own_step = OwnStep(pieces, self._by_rule) if pieces else None

    def to_fuse(self, optimizer: Optimizer, learners: Sequence[Tensor]) -> Update | None:
        """Plan an update from the gradients that `learners` are about to get, if a rule can make it."""
        try:
            check_known(optimizer)
            update = self.planner.plan(optimizer, learners)
        except Unreplayable:
            return None
        return update if update.parameters else None

    def step(self, optimizer: Optimizer, replay: bool, note: Callable[[Unreplayable], None]) -> bool:
        """Update from `.grad` by our rule, which a schedule cannot make compile again. Returns whether that applied."""
        try:
            check_known(optimizer)
            self._by_rule(optimizer, replay)
        except Unreplayable as cause:
            with self.own_step(optimizer, partial(note, cause)):
                optimizer.step()
            return False
        return True

    @contextmanager
    def own_step(self, optimizer: Optimizer, note_traced: Callable[[], None] = lambda: None) -> Iterator[None]:
        """For a block that calls `optimizer.step`."""
        own = None if torch.is_anomaly_enabled() else self._own_step
        with (
            # XLA has no fused kernels, and fuses the plain operations by itself.
            _switched_off(optimizer, "fused", (True,)),
            # One weight at a time is the CPU's order, which matters where two of them share their memory.
            _switched_off(optimizer, "foreach", (None, True) if self._is_lazy and ruled_class(optimizer) else ()),
            own.installed(optimizer) if own else nullcontext(),
        ):
            yield
        if own is None or own.was_traced:
            note_traced()

    def release(self) -> None:
        self.planner.release()
        self._programs.release()

    def _by_rule(self, optimizer: Optimizer, replay: bool = True) -> None:
        check_ruled(optimizer)
        with_grad = [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]
        self._programs.update(self.planner.plan(optimizer, with_grad), replay)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def has_stock_zero_grad(owner: Optimizer | Module) -> bool:
    return getattr(owner.zero_grad, "__func__", None) in (Optimizer.zero_grad, Module.zero_grad)


def drop_gradients(optimizer: Optimizer) -> None:
    """`zero_grad` comes too late to free their memory, and its profiling and its guard against Dynamo take longer."""
    for parameter in parameters_of(optimizer):
        parameter.grad = None


@contextmanager
def _switched_off(optimizer: Optimizer, option: str, values: Container[bool | None]) -> Iterator[None]:
    """Have the option be False for a step, in the groups where it has one of these values."""
    groups = [(each, each[option]) for each in getattr(optimizer, "param_groups", ()) if each.get(option, 0) in values]
    for group, _ in groups:
        group[option] = False
    try:
        yield
    finally:
        for group, value in groups:
            group[option] = value
