"""Compute a small piece on the host, where a shape that is always new, as after a boolean mask, costs no compile."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from sparkgap.engines import host
from sparkgap.engines.base import ReplayEngine

MAX_ELEMENTS = 2**24
"""Of a piece's operands, and of all that it computes. The host needs less time for those than a compile takes."""


def compute(module: fx.GraphModule, engine: ReplayEngine, args: Sequence[Any]) -> Sequence[Any]:
    """Call a graph that changes none of its arguments. Gradients of any order flow through the copies."""
    interpreter = _Interpreter(module)
    interpreter.extra_traceback = False
    with host.autocast_as_on(engine.device.type):
        results = interpreter.run(*_moved(engine, args, to_host=True))
    return _moved(engine, results, to_host=False)


class _Interpreter(fx.Interpreter):
    def fetch_args_kwargs_from_env(self, n: fx.Node) -> Any:
        def on_host(argument: Any) -> Any:
            return torch.device("cpu") if isinstance(argument, torch.device) else argument

        return fx.node.map_aggregate(super().fetch_args_kwargs_from_env(n), on_host)

    def run_node(self, n: fx.Node) -> Any:
        """A node may know the device in another way, as by its name."""
        result = super().run_node(n)
        return result.cpu() if isinstance(result, Tensor) else result


def _moved(engine: ReplayEngine, values: Sequence[Any], to_host: bool) -> list[Any]:
    away = {id(each): each for each in values if isinstance(each, Tensor) and each.is_cpu != to_host}
    copies = dict(zip(away, _Move.apply(engine, to_host, *away.values()), strict=True))
    return [copies.get(id(each), each) for each in values]


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, engine: ReplayEngine, to_host: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        if to_host:
            copies = engine.download(tensors)
        else:  # An upload is contiguous, but the views that follow were chosen for the CPU's strides.
            uploads = iter(engine.upload([each.detach() for each in tensors if each.is_contiguous()]))
            copies = [next(uploads) if each.is_contiguous() else each.to(engine.device) for each in tensors]
        context.engine, context.to_host = engine, to_host
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*(c for c, each in zip(copies, tensors, strict=True) if not each.requires_grad))
        return tuple(copies)

    @staticmethod
    def backward(context: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_moved(context.engine, grads, not context.to_host)
