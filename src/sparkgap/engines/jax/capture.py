"""Record a function of tensors once, as one plan: an operator's decomposition, a step or an update."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jax import numpy as jnp
from torch import Tensor

from sparkgap.engines.base import HostRoundTrip, TensorFunction
from sparkgap.engines.jax import tape, tensors, views
from sparkgap.engines.jax.arrays import Array
from sparkgap.engines.jax.tape import SEED, Plan
from sparkgap.engines.jax.tensors import Value
from sparkgap.engines.jax.views import Layout


class Captured(NamedTuple):
    plan: Plan
    """Its results are the new values of the inputs that change, and then the function's. All are contiguous."""
    mutated: list[int]


def capture(function: TensorFunction, inputs: Sequence[Tensor], share: tape.Share | None = None) -> Captured:
    """The function runs on stand-ins, and spends no random numbers. Raises HostRoundTrip. `share` is the tape's."""
    state = torch.get_rng_state()
    try:
        with tape.scratch() as scratch:
            stand_ins = [_stand_in(scratch, tensor) for tensor in inputs]
            layouts, before = list(map(Layout.of, stand_ins)), list(map(tensors.value_of, stand_ins))
            outputs = [None if each is None else each.resolve_conj().resolve_neg() for each in function(stand_ins)]
        seeds = _positions_in_stream(scratch.numbers[SEED], state)
    finally:
        torch.set_rng_state(state)
    mutated = [position for position, each in enumerate(stand_ins) if tensors.value_of(each) is not before[position]]
    if any(Layout.of(stand_ins[position])[:2] != layouts[position][:2] for position in mutated):
        raise RuntimeError("a tensor changes its shape or dtype in place")
    results = [*(stand_ins[position] for position in mutated), *outputs]
    found: list[Any] = [
        (scratch.place_of(tensors.value_of(t)), Layout.of(t), t.storage_offset()) for t in results if t is not None
    ]
    nodes, constants, count = scratch.nodes, scratch.inputs[len(inputs) :], len(inputs)
    numbers: dict[str, Any] = {kind: np.array(values, kind) for kind, values in scratch.numbers.items()}

    def evaluate(*arrays: Array) -> list[Array]:
        given = [*map(views.stored, arrays[:count], layouts), *map(jnp.asarray, constants)]
        read = tape.evaluate(nodes, given, {**numbers, SEED: [arrays[count + position] for position in seeds]}, share)
        return [read(*result) for result in found]

    kinds = tuple(None if each is None else Layout.contiguous(each.dtype, each.shape) for each in results)
    return Captured(Plan(evaluate, tuple(map(Layout.of, inputs)), kinds, (SEED,) * len(set(seeds))), mutated)


def _stand_in(scratch: tape.Tape, like: Tensor) -> Tensor:
    layout = Layout.of(like).dense()
    is_alike = not like.is_cpu and tensors.is_whole_storage(like)
    value = Value(tensors.value_of(like).form if is_alike else tensors.form_of(layout.stored_shape, layout.dtype, None))
    value.tape, value.place = scratch, scratch.add_input(value)
    return tensors.new(value, layout)


def _positions_in_stream(seeds: list[int], start: Tensor) -> list[int]:
    """A region that is computed twice goes back in the stream, so a seed may come again."""
    pairs: list[Any] = list(zip(seeds[::2], seeds[1::2], strict=True))
    generator = torch.Generator()
    generator.set_state(start)
    stream = tape.draw(len(set(pairs)), generator)
    positions = {pair: 2 * index for index, pair in enumerate(zip(stream[::2], stream[1::2], strict=True))}
    if positions.keys() != set(pairs) or not torch.equal(generator.get_state(), torch.get_rng_state()):
        raise HostRoundTrip("a random number generator")
    return [positions[pair] + half for pair in pairs for half in (0, 1)]
