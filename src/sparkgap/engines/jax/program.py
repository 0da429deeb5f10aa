"""Compile a function of tensors into one XLA program, and run it without recording."""

from collections.abc import Collection, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparkgap.engines.base import DeviceLost, Rehearsal, TensorFunction
from sparkgap.engines.jax import launches, tape, target, tensors, transfers, views
from sparkgap.engines.jax.arrays import Array
from sparkgap.engines.jax.capture import capture
from sparkgap.engines.jax.target import Executable
from sparkgap.engines.jax.tensors import Value
from sparkgap.engines.jax.views import Layout
from sparkgap.engines.lazy import bounds

_value, _form, _array = attrgetter("value"), attrgetter("form"), attrgetter("array")


def rehearse(function: TensorFunction, inputs: Sequence[Tensor]) -> Rehearsal:
    with bounds.collecting():
        plan, mutated = capture(function, inputs)
    return Rehearsal([result is not None for result in plan.results[len(mutated) :]], mutated)


class _Variant(NamedTuple):
    """The program for inputs that lie in their storages, and on the devices, in one way."""

    executable: Executable
    arguments: list[int] | None
    """The first input on each storage, or None if each has its own."""
    changed: list[int]
    """An input on each storage that gets a new value, in the order of the results."""


class Program:
    def __init__(self, function: TensorFunction, inputs: Sequence[Tensor], keep: Collection[int]) -> None:
        self._checked = bounds.Carrying(function)
        self._plan, self._mutated = capture(self._checked, inputs)
        self._outputs = self._plan.results[len(self._mutated) :]
        self._keep = keep
        self._from_host = [position for position, tensor in enumerate(inputs) if tensor.is_cpu]
        self._variants: dict[Any, _Variant] = {}
        if self._plan.forms:
            self._prepare(inputs)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor | None]:
        if not self._plan.forms:
            return [None] * (len(self._outputs) - 1)
        (executable, arguments, changed), storages, values = self._prepare(inputs)
        given = list(map(_array, values if arguments is None else map(values.__getitem__, arguments)))
        if self._plan.numbers:
            given.append(np.array(tape.draw(len(self._plan.numbers) // 2), tape.SEED))
        results = map(Value, executable.forms, launches.launch(executable, given, bool(changed)))
        for position in changed:
            storages[position].value = next(results)
        outputs = self._checked.deliver([layout and tensors.new(next(results), layout) for layout in self._outputs])
        launches.send_lasting_values()
        return outputs

    def _prepare(self, inputs: Sequence[Tensor]) -> tuple[_Variant, list[Any], list[Value]]:
        if bounds.is_overdue():
            transfers.download([])
        if self._from_host:
            inputs = list(inputs)
            for position, copy in zip(
                self._from_host, transfers.upload([inputs[position] for position in self._from_host]), strict=True
            ):
                inputs[position] = copy
        launches.flush()
        storages = list(map(Tensor.untyped_storage, inputs))
        values = list(map(_value, storages))
        if not {type(None), DeviceLost}.isdisjoint(map(type, map(_array, values))):
            values = _written(storages)
        identities = list(map(id, storages))
        firsts = None if len(set(identities)) == len(identities) else _first_positions(identities)
        key = (
            tuple(map(_form, values)),
            tuple(map(Tensor.stride, inputs)),
            tuple(map(Tensor.storage_offset, inputs)),
            firsts,
            torch.get_float32_matmul_precision(),
        )
        variant = self._variants.get(key)
        if variant is None:
            variant = self._variants[key] = self._compile(inputs, firsts or tuple(range(len(inputs))))
        return variant, storages, values

    def _compile(self, inputs: Sequence[Tensor], firsts: tuple[int, ...]) -> _Variant:
        plan, mutated = self._plan, self._mutated
        arguments = sorted(set(firsts))
        index = {position: count for count, position in enumerate(arguments)}
        places = [(index[firsts[i]], Layout.of(each), int(each.storage_offset())) for i, each in enumerate(inputs)]
        kept = {places[position][0] for position in self._keep}
        origins = sorted({places[position][0] for position in mutated}, key=lambda origin: (origin in kept, origin))

        def function(*given: Array) -> list[Array]:
            bases = list(given)
            seeds = [given[-1][position] for position in range(len(plan.numbers))]
            results = plan.function(
                *(views.read(bases[base], layout, offset) for base, layout, offset in places), *seeds
            )
            for position, result in zip(mutated, results, strict=False):
                base, layout, offset = places[position]
                bases[base] = views.write(bases[base], layout, offset, result)
            return [*(bases[origin] for origin in origins), *results[len(mutated) :]]

        forms = [tensors.value_of(inputs[position]).form for position in arguments]
        results = [*(forms[origin] for origin in origins), *plan.forms[len(mutated) :]]
        forms += [tensors.form_of((len(plan.numbers),), torch.uint32, target.current.whole)] * bool(plan.numbers)
        donated = [origin for origin in origins if origin not in kept]
        weights = {tuple(tensor.shape) for tensor in inputs if tensor.requires_grad}
        executable = target.current.compile(function, forms, origins, donated, results, weights)
        return _Variant(
            executable, None if len(arguments) == len(inputs) else arguments, [arguments[i] for i in origins]
        )


def _first_positions(identities: list[int]) -> tuple[int, ...]:
    first: dict[int, int] = {}
    return tuple(first.setdefault(identity, position) for position, identity in enumerate(identities))


def _written(storages: Sequence[Any]) -> list[Value]:
    """Give zeros to storages that nothing has been written to."""
    for storage in storages:
        if isinstance(storage.value.array, DeviceLost):
            raise DeviceLost(*storage.value.array.args)
        if storage.value.array is None:
            zeros = torch.zeros(storage.value.form.shape, dtype=storage.value.form.dtype, device="cpu")
            (storage.value,) = transfers.uploaded_values([zeros])
    return list(map(_value, storages))
