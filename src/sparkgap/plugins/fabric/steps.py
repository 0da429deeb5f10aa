"""Find the ends of steps in a loop that the user wrote, and cut the graph there."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.optim import Optimizer

from sparkgap import torch_private
from sparkgap.backends.base import Runtime
from sparkgap.interrupts import HeldInterrupt
from sparkgap.replay.engine import Engine
from sparkgap.replay.optimizers import Planner, check_known
from sparkgap.replay.report import Report, Unreplayable
from sparkgap.replay.updater import step_known, unfused


class FabricSteps:
    """A graph ends with an optimizer's step, and at the first forward pass after a backward pass or an evaluation."""

    def __init__(self, runtime: Runtime, report: Report) -> None:
        self._runtime = runtime
        self._report = report
        self._planner = Planner(runtime)
        self._engine = Engine(runtime, nullcontext)
        self._interrupt = HeldInterrupt()
        self._depth = 0
        self._step_is_over = False

    @contextmanager
    def around_forward(self) -> Iterator[None]:
        # Activation checkpointing repeats forward passes within the backward pass.
        if self._depth or torch_private.is_in_backward():
            yield
            return
        if self._step_is_over:
            self._cut()
        self._runtime.follow_host_seed()
        self._step_is_over = not torch.is_grad_enabled()
        self._depth += 1
        try:
            with _no_grad_for_inference_mode():
                yield
        finally:
            self._depth -= 1

    def watch_for_backward(self, output: Any) -> None:
        # Overriding the strategy's `backward` instead would make Fabric refuse a plain `loss.backward()`.
        for leaf in torch_private.tree_leaves(output):
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn:
                leaf.register_hook(self._note_backward)

    def _note_backward(self, _: torch.Tensor) -> None:
        self._step_is_over = True

    def optimizer_step(self, optimizer: Optimizer, plain_step: Callable[[], Any], has_closure: bool) -> Any:
        try:
            check_known(optimizer)
        except Unreplayable:
            is_known = False
        else:
            is_known = not has_closure
        self._interrupt.hold()
        try:
            if is_known:
                step_known(optimizer, self._planner, self._engine, replay=False)
                result = None
            else:
                with unfused(optimizer):
                    result = plain_step()
            self._cut()
            self._report.traced_steps += 1
        finally:
            self._interrupt.release()
        return result

    def _cut(self) -> None:
        self._step_is_over = False
        self._runtime.cut()


@contextmanager
def _no_grad_for_inference_mode() -> Iterator[None]:
    """Lazy tensors fail under `inference_mode`."""
    if not torch.is_inference_mode_enabled():
        yield
        return
    with torch.inference_mode(False), torch.no_grad():
        yield
