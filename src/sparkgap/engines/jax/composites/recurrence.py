"""One layer and direction of an RNN as a loop over time, and its gradients as another. Time comes first."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from sparkgap.engines.jax.arrays import Array
from sparkgap.engines.jax.lowerings.products import linear, product
from sparkgap.engines.jax.lowerings.reductions import total


class _Layer(NamedTuple):
    start: list[Array]
    """The state, in at least float32."""
    of_input: Array
    of_state: Array
    biases: Sequence[Array]
    projections: Sequence[Array]

    @classmethod
    def of(cls, given: Sequence[Array], kind: str, has_biases: bool) -> "_Layer":
        count = _state_size(kind)
        of_input, of_state, *rest = given[count:]
        start = [each.astype(jnp.promote_types(of_input.dtype, np.float32)) for each in given[:count]]
        return cls(start, of_input, of_state, rest[: 2 * has_biases], rest[2 * has_biases :])

    def from_input(self, x: Array) -> Array:
        return _times(x, self.of_input) + (self.biases[0] if self.biases else 0)

    def from_state(self, hidden: Array) -> Array:
        return _times(hidden, self.of_state) + (self.biases[1] if self.biases else 0)


def _state_size(kind: str) -> int:
    return 2 if kind == "lstm" else 1


def _times(values: Array, weight: Array) -> Array:
    return linear(values.astype(weight.dtype), weight)


def advance(kind: str, from_input: Array, from_state: Array, state: Sequence[Array]) -> list[Array]:
    if kind == "lstm":
        enter, keep, new, show = jnp.split(from_input + from_state, 4, -1)
        cell = lax.logistic(keep) * state[1] + lax.logistic(enter) * jnp.tanh(new)
        return [lax.logistic(show) * jnp.tanh(cell), cell]
    if kind == "gru":
        (reset, keep, new), (old_reset, old_keep, old) = jnp.split(from_input, 3, -1), jnp.split(from_state, 3, -1)
        new = jnp.tanh(new + lax.logistic(reset + old_reset) * old)
        return [new + lax.logistic(keep + old_keep) * (state[0] - new)]
    return [(jnp.tanh if kind == "rnn_tanh" else jax.nn.relu)(from_input + from_state)]


def _step(kind: str, is_running: Array, from_input: Array, from_state: Array, state: Any, projections: Any) -> Any:
    new = advance(kind, from_input, from_state, state)
    new[0] = _times(new[0], projections[0]) if projections else new[0]
    return [jnp.where(is_running[:, None], a, b) for a, b in zip(new, state, strict=True)]


def states(x: Array, lengths: Array, *given: Array, kind: str, has_biases: bool, is_reverse: bool) -> list[Array]:
    """The state after each time. `given` holds the first and the weights. Outside its length, a sequence rests."""
    layer = _Layer.of(given, kind, has_biases)

    def step(state: list[Array], item: tuple[Array, Array]) -> tuple[list[Array], list[Array]]:
        time, from_input = item
        new = _step(kind, time < lengths, from_input, layer.from_state(state[0]), state, layer.projections)
        return new, new

    return lax.scan(step, layer.start, (jnp.arange(len(x)), layer.from_input(x)), reverse=is_reverse)[1]


def gradients(x: Array, lengths: Array, *given: Array, kind: str, has_biases: bool, is_reverse: bool) -> list[Any]:
    """Those of `states`. JAX's own would repeat its loop, and multiply for the weights' gradients at each time."""
    count = _state_size(kind)
    layer, after, grads = _Layer.of(given[: -2 * count], kind, has_biases), given[-2 * count : -count], given[-count:]
    before = [
        jnp.concatenate([each[1:], first[None]] if is_reverse else [first[None], each[:-1]])
        for first, each in zip(layer.start, after, strict=True)
    ]

    def step(later: Any, item: Any) -> tuple[Any, list[Array]]:
        time, own, *operands = item
        pull = jax.vjp(partial(_step, kind, time < lengths), *operands, layer.projections)[1]
        *gates, of_state, of_projections = pull(list(map(jnp.add, later[0], own)))
        of_state[0] += product(gates[1].astype(layer.of_state.dtype), layer.of_state)
        return (of_state, list(map(jnp.add, later[1], of_projections))), gates

    items = (jnp.arange(len(x)), grads, layer.from_input(x), layer.from_state(before[0]), before)
    zeros = jax.tree.map(lambda each: jnp.zeros(each.shape, before[0].dtype), (layer.start, layer.projections))
    (of_start, of_projections), gates = lax.scan(step, zeros, items, reverse=not is_reverse)
    narrow = [each.astype(x.dtype) for each in gates]
    summed = partial(jnp.einsum, "tbg,tbh->gh", preferred_element_type=gates[0].dtype)
    of_weights = [summed(narrow[0], x), summed(narrow[1], before[0].astype(x.dtype))]
    of_biases = [total(each, (0, 1)) for each in gates] if has_biases else []
    return [product(narrow[0], layer.of_input), None, *of_start, *of_weights, *of_biases, *of_projections]
