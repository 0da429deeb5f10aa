"""Run an optimizer's own `step` in pieces. Where it calls a `step` of torch.optim, our rule does that part."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any
from unittest import mock

import torch
from torch.optim import Optimizer

from sparkgap.core import torch_private
from sparkgap.replay.capture.dynamo import frames
from sparkgap.replay.pieces.runner import Pieces
from sparkgap.replay.update.optimizers import ruled_class
from sparkgap.report.record import Unreplayable


class OwnStep:
    def __init__(self, pieces: Pieces, by_rule: Callable[[Optimizer], None]) -> None:
        """`by_rule` updates from `.grad`, or raises Unreplayable."""
        self.was_traced = False
        """Whether the latest step had to be."""
        self._pieces, self._by_rule = pieces, by_rule
        self._replacements: dict[Any, Callable[..., Any]] = {}
        self._ruled: list[bool] = []
        self._started = 0

    @contextmanager
    def installed(self, optimizer: Optimizer) -> Iterator[None]:
        wrapped = [each for each in vars(optimizer).values() if isinstance(each, Optimizer)]
        is_scheduled = torch_private.is_only_scheduled(optimizer)
        with ExitStack() as stack:
            for kind in set(filter(None, map(ruled_class, [optimizer, *wrapped]))):
                stack.enter_context(mock.patch.object(kind, "step", self._replacement(kind.step)))
            step = optimizer.step
            if is_scheduled:  # That wrapper holds on to the class's own `step`.
                step = MethodType(type(optimizer).step, optimizer)
                torch_private.note_step(optimizer)
            stack.enter_context(mock.patch.object(optimizer, "step", partial(self._step, step)))
            yield

    def _replacement(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Dynamo's guards hold only while this is the same function."""
        if step not in self._replacements:
            ruled = torch_private.stepping_with(step, lambda stock: lambda *a, **k: self._rule(stock, *a, **k))
            self._replacements[step] = frames.apart(ruled)
        return self._replacements[step]

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if closure := kwargs.get("closure"):
            kwargs["closure"] = frames.apart(lambda *a, **k: self._close(closure, *a, **k))
        self._ruled, self._started = [], self._pieces.launches
        result = self._pieces.call(step, *args, **kwargs)
        self.was_traced = not (all(self._ruled) if self._ruled else self._pieces.launches > self._started)
        return result

    def _close(self, closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        self._started = self._pieces.launches
        return loss

    def _rule(self, stock: Callable[..., Any], optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        try:
            self._by_rule(optimizer)
        except Unreplayable:
            self._ruled.append(False)
            stock(optimizer)
        else:
            self._ruled.append(True)
        return loss
