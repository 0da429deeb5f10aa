"""Call a function of JAX arrays on tensors, as one node of the tape."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import jax
import torch
from cachetools import LRUCache
from torch import Tensor

from sparkgap.core.threads import in_turn
from sparkgap.engines.jax import arrays, planning, tape, target, tensors
from sparkgap.engines.jax.arrays import Array
from sparkgap.engines.jax.tape import Plan
from sparkgap.engines.jax.views import Layout

Function = Callable[..., Sequence[Array]]
_plans: LRUCache[Any, Plan] = LRUCache(4096)


@in_turn
def apply(function: Function, operands: Sequence[Tensor], **options: Any) -> list[Tensor]:
    """Autograd does not see the call. Plans are kept by the function and its options, so it must be no closure."""
    if not tensors.is_own(operands[0]):
        return _like_results(partial(function, **options), operands)
    layouts = tuple(map(Layout.of, operands))
    key = (function, layouts, target.current.platform, target.current.whole, *options.items())
    if key not in _plans:
        jitted, results = planning.traced(lambda *given: list(function(*given, **options)), operands, ())
        _plans[key] = Plan(
            jitted, layouts, tuple(Layout.contiguous(arrays.torch_dtype(r.dtype), r.shape) for r in results)
        )
    return tape.call(_plans[key], operands)


def _like_results(function: Function, operands: Sequence[Tensor]) -> list[Tensor]:
    """For Dynamo's stand-ins, which have no values."""
    _, results = planning.traced(lambda *given: list(function(*given)), operands, ())
    return [operands[0].new_empty(each.shape, dtype=arrays.torch_dtype(each.dtype)) for each in results]


def differentiable(
    function: Function, operands: Sequence[Tensor], backward: Function | None = None, **options: Any
) -> tuple[Tensor, ...]:
    """The same with JAX's derivatives, of any order. All results must be floating.

    Only the operands are kept for the backward pass, which computes the rest again. Or else `backward` gets the
    operands, the results and their gradients, and returns a gradient for each operand.
    """
    return _Differentiable.apply(function, backward, tuple(options.items()), *operands)


def seed() -> Tensor:
    """An operand from which `key` makes the key for a function's random numbers."""
    return torch.empty(2, dtype=torch.int64, device=tensors.NAME).random_(2**32)


def key(seed: Array) -> Array:
    return jax.random.wrap_key_data(seed.astype("uint32"), impl="threefry2x32")


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, function: Function, backward: Function | None, options: Any, *operands: Tensor
    ) -> tuple[Tensor, ...]:
        results = apply(function, operands, **dict(options))
        context.pull = _picked if backward else _pulled_back
        context.options = {"of": backward or function, "options": options}
        context.save_for_backward(*operands, *(results if backward else ()))
        return tuple(results)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wanted = context.needs_input_grad[3:]
        found = iter(differentiable(context.pull, [*context.saved_tensors, *grads], wanted=wanted, **context.options))
        return None, None, None, *(next(found) if is_wanted else None for is_wanted in wanted)


def _picked(*given: Array, of: Function, options: Any, wanted: tuple[bool, ...]) -> Sequence[Array]:
    return list(compress(of(*given, **dict(options)), wanted))


def _pulled_back(*given: Array, of: Function, options: Any, wanted: tuple[bool, ...]) -> Sequence[Array]:
    operands, grads = given[: len(wanted)], list(given[len(wanted) :])

    def function(*chosen: Array) -> list[Array]:
        supply = iter(chosen)
        merged = [next(supply) if is_wanted else each for each, is_wanted in zip(operands, wanted, strict=True)]
        return list(of(*merged, **dict(options)))

    return jax.vjp(function, *(each for each, is_wanted in zip(operands, wanted, strict=True) if is_wanted))[1](grads)
