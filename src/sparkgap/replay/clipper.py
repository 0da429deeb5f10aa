"""Have torch's functions for clipping run as cached programs, where a step's own program has not clipped.

Traced, they take several operators for each parameter. The Trainer and Fabric call them too.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from operator import attrgetter
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.utils.clip_grad import clip_grad_value_

from sparkgap.core import torch_private
from sparkgap.core.environment import shared
from sparkgap.engines.base import ReplayEngine
from sparkgap.replay.programs import Programs
from sparkgap.replay.update.optimizers import DTYPES
from sparkgap.report.watch import Watch

_CAUSE = "the clipping of gradients"
_grad, _kind = attrgetter("grad"), attrgetter("__class__", "layout", "device", "requires_grad", "dtype")
_active: "weakref.WeakKeyDictionary[Clipper, None]" = weakref.WeakKeyDictionary()
"""In the order of their starts."""


class Clipper:
    def __init__(self, engine: ReplayEngine, watch: Watch) -> None:
        self._engine, self._programs = engine, Programs(engine, nullcontext, watch)
        self._plain_kinds = {(Tensor, torch.strided, engine.device, False, dtype) for dtype in DTYPES}

    @contextmanager
    def installed(self) -> Iterator[None]:
        _active[self] = None
        try:
            with _replaced():
                yield
        finally:
            _active.pop(self, None)  # The collector has cleared the entry if it ends a Fabric that nobody closed.
            self._programs.release()

    def takes(self, grads: list[Tensor]) -> bool:
        is_plain = bool(grads) and set(map(_kind, grads)) <= self._plain_kinds
        return is_plain and len(set(map(torch_private.storage_id, grads))) == len(grads)

    def norm(self, grads: list[Tensor], order: float, needs_finite: bool) -> Tensor | None:
        """None if it had to be finite and is not."""
        function = functools.partial(_norm, order)
        (norm,) = self._programs.run(order, function, grads, _CAUSE)
        return norm if not needs_finite or self._engine.download([norm])[0].isfinite() else None

    def change(self, function: Callable[[Sequence[Tensor]], list[Tensor]], tensors: list[Tensor], limit: Any) -> None:
        """The limit is an input, so that a schedule for it compiles nothing."""
        number = torch.tensor(float(limit), dtype=torch.float32, device="cpu")
        self._programs.run(function, function, [*tensors, number], _CAUSE)


def _norm(order: float, grads: Sequence[Tensor]) -> list[Tensor]:
    return [torch.nn.utils.get_total_norm(grads, order, foreach=False)]


def _scale(tensors: Sequence[Tensor]) -> list[Tensor]:
    *grads, norm, limit = tensors
    factor = ((norm + 1e-6).reciprocal() * limit).to(norm.dtype)
    factor = torch.where(factor > 1, 1.0, factor)
    for grad in grads:
        grad.mul_(factor)
    return []


def _clamp(tensors: Sequence[Tensor]) -> list[Tensor]:
    *grads, limit = tensors
    for grad in grads:
        grad.copy_(grad.float().clamp(-limit, limit))
    return []


def _clipper_for(grads: list[Tensor]) -> Clipper | None:
    clippers = () if torch.compiler.is_dynamo_compiling() else reversed(list(_active))
    return next((clipper for clipper in clippers if clipper.takes(grads)), None)


def _grads_of(parameters: list[Tensor]) -> list[Tensor]:
    return [grad for grad in map(_grad, parameters) if grad is not None]


def _total_norm(grads: list[Tensor], norm_type: float, error_if_nonfinite: bool, foreach: bool | None) -> Tensor:
    clipper = _clipper_for(grads)
    norm = clipper.norm(grads, float(norm_type), error_if_nonfinite) if clipper else None
    return torch.nn.utils.get_total_norm(grads, norm_type, error_if_nonfinite, foreach) if norm is None else norm


def _clip_with_norm(parameters: list[Tensor], max_norm: float, norm: Tensor, foreach: bool | None) -> None:
    if clipper := _clipper_for(grads := _grads_of(parameters)):
        return clipper.change(_scale, [*grads, norm], max_norm)
    return torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm, foreach)


@functools.wraps(clip_grad_value_)
def clip_by_value(parameters: Any, clip_value: float, foreach: bool | None = None) -> None:
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if clipper := _clipper_for(grads := _grads_of(parameters)):
        return clipper.change(_clamp, grads, clip_value)
    return clip_grad_value_(parameters, clip_value, foreach)


@shared
@contextmanager
def _replaced() -> Iterator[None]:
    with (
        torch_private.replacing_halves_of_clipping(_total_norm, _clip_with_norm),
        mock.patch.object(torch.nn.utils, "clip_grad_value_", clip_by_value),
    ):
        yield
