"""Find the ends of steps in a loop that the user wrote, and cut the graph there."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from sparkgap.core import torch_private
from sparkgap.core.trees import tensors_in
from sparkgap.replay.session import Session
from sparkgap.state import interrupts


class FabricSteps:
    """A graph ends with an optimizer's step, and at the first forward pass after a backward pass or an evaluation."""

    _active: ClassVar["WeakKeyDictionary[FabricSteps, None]"] = WeakKeyDictionary()
    """In the order of their starts. Few loops call `teardown`, and their models must not stay alive for it."""

    def __init__(self, session: Session, is_one_host: bool) -> None:
        self.session = session
        self.is_one_host = is_one_host
        """Several have to read the device in one order, which the loop's own calls could upset if a read waited."""
        self.is_in_step = False
        """Whether a function from `replay` is running, which marks the ends of its step by itself."""
        self._engine = session.engine
        self._depth = 0
        self._step_is_over = False
        self._active[self] = None

    @classmethod
    def latest(cls, device: torch.device | None) -> "FabricSteps | None":
        return next((steps for steps in reversed(list(cls._active)) if device in (None, steps._engine.device)), None)

    @property
    def is_active(self) -> bool:
        return self in self._active

    @property
    def is_in_forward(self) -> bool:
        """An engine that is not lazy has no graphs to end, and so is not told of forward passes."""
        return bool(self._depth) if self._engine.is_lazy else not torch_private.is_in_backward()

    def adopt(self, module: torch.nn.Module, precision: Any) -> None:
        if self._engine.is_lazy:
            precision.steps = self
        if self.session.pieces:
            torch_private.route_calls(module, partial(_forward, weakref.ref(self)))

    def release(self) -> None:
        del self._active[self]
        self.session.metrics.catch_up()

    @contextmanager
    def whole_step(self) -> Iterator[None]:
        self.is_in_step = True
        try:
            yield
        finally:
            self.is_in_step = self._step_is_over = False

    @contextmanager
    def around_forward(self) -> Iterator[None]:
        # Activation checkpointing repeats forward passes within the backward pass.
        if self._depth or torch_private.is_in_backward():
            yield
            return
        if self._step_is_over:
            self._flush()
        self._engine.set_random_state(None)
        self._step_is_over = not torch.is_grad_enabled()
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def watch_for_backward(self, output: Any) -> None:
        # Overriding the strategy's `backward` instead would make Fabric refuse a plain `loss.backward()`.
        for leaf in tensors_in(output):
            if leaf.grad_fn:
                leaf.register_hook(self._note_backward)

    def _note_backward(self, _: torch.Tensor) -> None:
        self._step_is_over = True

    def optimizer_step(self, optimizer: Optimizer, stock: Callable[[], Any], has_closure: bool) -> Any:
        if not self.is_in_step:
            self.session.interrupt.hold()
        try:
            if has_closure:
                with self.session.updater.own_step(optimizer):
                    result = stock()
            else:
                self.session.updater.step(optimizer, replay=bool(self.session.pieces), note=lambda _: None)
                result = None
            if not self.is_in_step:
                self._flush()
                self.session.watch.count(self.session.slower_path(), trains=True)
                if self.session.pieces:
                    self.session.pieces.start_step()
        finally:
            if not self.is_in_step:
                self.session.interrupt.release()
        return result

    def _flush(self) -> None:
        self._step_is_over = False
        self._engine.flush()
        self.session.watch.settle("a traced step")


def _forward(steps: "weakref.ref[FabricSteps]", call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A module that Fabric has set up runs in pieces, for as long as that run lasts."""
    owner = steps()
    if owner is None or not owner.is_active or not owner.is_in_forward or torch.is_anomaly_enabled():
        return call(*args, **kwargs)
    assert owner.session.pieces
    interrupts.between_calls()
    if torch.is_grad_enabled():
        owner.session.engine.take_thread()
    owner.session.metrics.catch_up()
    return owner.session.pieces.call(call, *args, **kwargs)
