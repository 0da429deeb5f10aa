"""Note what passes through each module in one batch. The hooks would keep a step from being replayed."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparkgap.comparison import gaps
from sparkgap.core import trees

_LIMIT = gaps.LIMIT / 10
"""Later modules may widen a gap."""


class Event(NamedTuple):
    module: str
    subject: str
    call: int
    is_of_weight: bool


class Probes:
    def __init__(self) -> None:
        self.seen: dict[Event, Tensor] = {}
        """In the order in which they were computed."""
        self._calls: Counter[tuple[str, str]] = Counter()

    @contextmanager
    def attached(self, root: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for path, module in root.named_modules():
                if isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                    continue
                name = f"{path} ({type(module).__name__})" if path else type(module).__name__
                hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                hooks.enter_context(module.register_forward_hook(partial(self._leave, name)))
                for own, weight in module.named_parameters(recurse=False):
                    if weight.requires_grad and not nn.parameter.is_lazy(weight):
                        note = partial(self._note, name, f"the gradient of its {own}", is_of_weight=True)
                        hooks.enter_context(weight.register_hook(note))
            yield
        self.seen = {event: tensor.cpu() for event, tensor in self.seen.items()}

    def first_difference(self, expected: "Probes") -> str | None:
        floor = gaps.noise_floor(tensor for event, tensor in expected.seen.items() if event.is_of_weight)
        for event, tensor in expected.seen.items():
            if event in self.seen:
                gap = gaps.relative(self.seen[event], tensor, floor if event.is_of_weight else 0)
                if gap > _LIMIT:
                    return f"{event.module}: {event.subject}, by {gap:.1e}"
        return None

    def _enter(self, name: str, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        # A view of its own gets the share of the gradient that comes through this module alone.
        views = {id(x): x.view_as(x) for x in args if isinstance(x, Tensor) and x.grad_fn and not x.is_sparse}
        for view in views.values():
            if view.requires_grad:
                view.register_hook(partial(self._note, name, "the gradient that it passes back"))
        return tuple(views.get(id(x), x) for x in args)

    def _leave(self, name: str, _: nn.Module, args: Any, output: Any) -> None:
        for tensor in trees.tensors_in(output):
            self._note(name, "its output", tensor)
            if tensor.grad_fn:
                tensor.register_hook(partial(self._note, name, "the gradient that reaches its output"))

    def _note(self, name: str, subject: str, tensor: Tensor | None, is_of_weight: bool = False) -> None:
        self._calls[name, subject] += 1
        if tensor is not None:
            self.seen[Event(name, subject, self._calls[name, subject], is_of_weight)] = (
                tensor.detach().to_dense().clone()
            )
