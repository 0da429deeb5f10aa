"""Work that has been asked for and not yet run, and turning it into a function of arrays."""

import functools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import starmap
from typing import Any

import torch
from jax import numpy as jnp
from torch import Tensor

from sparkgap.core.threads import in_turn
from sparkgap.engines.base import DeviceLost, HostRoundTrip
from sparkgap.engines.jax import tensors, views
from sparkgap.engines.jax.arrays import Array, numpy_dtype
from sparkgap.engines.jax.tensors import Form, Member, Value
from sparkgap.engines.jax.views import Layout

SEED = "uint32"
"""The kind of the numbers that seed a random operation, two for each."""
_UNWRITTEN = -(2**62)
Share = Callable[[Array, bool], Array]


@dataclass(frozen=True, eq=False)
class Plan:
    """One kind of call, as a function of arrays."""

    function: Callable[..., Sequence[Array]]
    """Takes the operands and then the numbers, and returns a storage for each result."""
    operands: tuple[Layout, ...]
    results: tuple[Layout | None, ...]
    """None stands for a result that is None."""
    numbers: tuple[str, ...] = ()
    """The dtype of each Python number that is an input."""
    convolves: bool = False
    """If so, its first result is computed with the channels last."""

    @functools.cached_property
    def forms(self) -> list[Form]:
        return [tensors.form_of(each.stored_shape, each.dtype, None) for each in self.results if each]


class Tape:
    """A place is the number of a result in the order of recording, or the complement of an input's."""

    def __init__(self, is_scratch: bool = False) -> None:
        self.is_scratch = is_scratch
        self.nodes: list[Any] = []
        """Each plan, followed by the place and the offset of each of its operands."""
        self.numbers: defaultdict[str, list[Any]] = defaultdict(list)
        self.made: list[weakref.ref[Value]] = []
        self.inputs: list[Array] = []
        self.forms: list[Form] = []
        self.sources: list[weakref.ref[Value]] = []
        self._places: dict[int, int] = {}

    def record(self, plan: Plan, operands: Sequence[Tensor], numbers: Sequence[Any] = ()) -> list[Value]:
        node: list[Any] = [plan]
        for tensor in operands:
            value = tensor.untyped_storage().value  # type: ignore[attr-defined]
            node += value.place if value.tape is self else self.place_of(value), tensor.storage_offset()
        for kind, number in zip(plan.numbers, numbers, strict=True):
            self.numbers[kind].append(number)
        return self._add(node)

    def assign(self, target: Tensor, value: Value, layout: Layout) -> None:
        """Change a tensor in place. It takes over a new value, which is the storage of a tensor with that layout."""
        storage: Any = target.untyped_storage()
        old = storage.value
        is_same = value.form.shape == old.form.shape and value.form.dtype == old.form.dtype
        if not (is_same and layout == (target.dtype, target.shape, target.stride())):
            plan = _writing(old.form.layout, Layout.of(target), target.storage_offset(), layout)
            (value,) = self._add([plan, self.place_of(old), 0, self.place_of(value), 0])
        if value.tape is self:
            place = self.place_of(old)
            value.origin = ~place if _UNWRITTEN < place < 0 else old.origin
        storage.value = value

    def place_of(self, value: Value) -> int:
        if value.tape is self:
            return value.place
        if value.tape is not None:
            raise HostRoundTrip("a tensor from outside the step")
        if type(value) is Member:
            return self.taken_out(value).place
        if value.array is None:
            return _UNWRITTEN
        if isinstance(value.array, DeviceLost):
            raise DeviceLost(*value.array.args)
        place = self._places.get(id(value.array))
        if place is None:
            place = self._places[id(value.array)] = self.add_input(value)
        return place

    def taken_out(self, member: Member) -> Value:
        """A value of its own with the member's present contents."""
        return self._add([_copying(member.form.layout), self.place_of(tensors.holder(member)), member.start])[0]

    def add_input(self, value: Value) -> int:
        self.inputs.append(value.array)
        self.forms.append(value.form)
        self.sources.append(weakref.ref(value))
        return -len(self.inputs)

    def _add(self, node: list[Any]) -> list[Value]:
        self.nodes += node
        values = [Value(form, None, self, place) for place, form in enumerate(node[0].forms, len(self.made))]
        self.made += map(weakref.ref, values)
        return values


current = Tape()


def call(plan: Plan, operands: Sequence[Tensor], numbers: Sequence[Any] = ()) -> list[Any]:
    """Record a call, and return its results as new tensors."""
    values = iter(current.record(plan, operands, numbers))
    return [layout and tensors.new(next(values), layout) for layout in plan.results]


@in_turn
def sharding_of(value: Value) -> Any:
    """How a value lies on the devices, or will. None if XLA has yet to choose."""
    return value.form.sharding if value.origin is None else value.tape.forms[value.origin].sharding


@contextmanager
def scratch() -> Iterator[Tape]:
    """Nothing that the block records will run as it stands."""
    global current
    previous, current = current, Tape(is_scratch=True)
    try:
        yield current
    finally:
        current = previous


def draw(count: int, generator: torch.Generator | None = None) -> list[int]:
    """The seeds of so many random operations. They come from the host's generator, whose state is thus the only one."""
    return torch.randint(2**32, (2 * count,), generator=generator, device="cpu").tolist() if count else []


def evaluate(
    nodes: Sequence[Any],
    inputs: Sequence[Array],
    numbers: Mapping[str, Sequence[Array]],
    share: Share | None = None,
) -> Callable[[int, Layout, int], Array]:
    """Trace the nodes with JAX. The function that is returned gives a view of the value at a place.

    Each result that several nodes read passes through `share`, which is also told if it is best kept with its channels
    last. That holds for a convolution's, and for what is made of those without a change of view.
    """
    made: list[Array] = []
    images: dict[int, Layout] = {}

    @functools.cache
    def read(place: int, layout: Layout, offset: int) -> Array:
        if place == _UNWRITTEN:
            return jnp.zeros(layout.shape, numpy_dtype(layout.dtype))
        return views.read(made[place] if place >= 0 else inputs[~place], layout, offset)

    items, supplies = iter(nodes), {kind: iter(range(len(each))) for kind, each in numbers.items()}
    calls = [(plan, [(next(items), layout, next(items)) for layout in plan.operands]) for plan in items]
    readers = Counter(place for _, operands in calls for place in {operand[0] for operand in operands})
    for plan, operands in calls:
        given = [*starmap(read, operands), *(numbers[kind][next(supplies[kind])] for kind in plan.numbers)]
        sources = [layout for place, layout, _ in operands if images.get(place) == layout]
        if plan.convolves and (first := plan.results[0]):
            sources.append(first)
        for result, layout in zip(plan.function(*given), filter(None, plan.results), strict=True):
            place = len(made)
            if sources and _is_like(layout, sources[0]):
                images[place] = layout
            made.append(share(result, place in images) if share and readers[place] > 1 else result)
    return read


def _is_like(layout: Layout, image: Layout) -> bool:
    """One in torch's `channels_last` is stored that way already."""
    is_batch = len(layout.shape) == len(image.shape) and layout.shape[0] == image.shape[0]
    return is_batch and layout.stored_shape == layout.shape


@functools.lru_cache(maxsize=2**13)
def _copying(layout: Layout) -> Plan:
    return Plan(lambda array: [array], (layout,), (layout,))


@functools.lru_cache(maxsize=2**13)
def _writing(base: Layout, target: Layout, offset: int, source: Layout) -> Plan:
    def write(array: Array, values: Array) -> list[Array]:
        return [views.write(array, target, offset, values.astype(numpy_dtype(target.dtype)))]

    return Plan(write, (base, source), (base,))
