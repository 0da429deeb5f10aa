"""Where each of JAX's primitives takes a split dimension, and how it runs with that one kept apart. See `merges.py`."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from jax import lax

Shape = tuple[int, ...]


class Place(NamedTuple):
    """The split dimension lies within `axis`, which runs through it `repeats` times."""

    axis: int
    repeats: int = 1

    @property
    def is_apart(self) -> bool:
        """Whether the array has two dimensions for that axis."""
        return self.repeats > 1

    def shape(self, shape: Shape) -> Shape:
        if not self.is_apart:
            return shape
        size = shape[self.axis]
        return self.entries(shape, *((1, 1) if size == 1 else (self.repeats, size // self.repeats)))

    def entries(self, entries: Sequence[Any], outer: Any, inner: Any) -> tuple[Any, ...]:
        return (*entries[: self.axis], outer, inner, *entries[self.axis + 1 :])

    def dims(self, dims: Iterable[int]) -> Shape:
        if not self.is_apart:
            return tuple(dims)
        return tuple(each for dim in dims for each in range(dim + (dim > self.axis), dim + 1 + (dim >= self.axis)))

    def at(self, axis: int) -> "Place":
        return Place(axis, self.repeats)


NOWHERE = Place(-1)


class Rewrite(NamedTuple):
    operands: Sequence[Place]
    results: Sequence[Place]
    function: Callable[..., Any] | None = None
    """It takes the operands in the shapes of their places. With None, the equation stands as it is."""


def of(equation: Any, given: Sequence[Place]) -> Rewrite:
    """`given` has the places of the equation's operands."""
    shapes = [each.aval.shape for each in (*equation.invars, *equation.outvars)]
    if set(given) <= {NOWHERE} or any(0 in shape for shape in shapes):
        return Rewrite(given, [NOWHERE] * len(equation.outvars))
    rule = _RULES.get(equation.primitive.name)
    rewrite = rule(equation, given, shapes) if rule else None
    if rewrite is None:
        return Rewrite(given, [_guess(given, shapes, shape) for shape in shapes[len(given) :]])
    is_changed = any(place.is_apart for place in (*rewrite.operands, *rewrite.results))
    return rewrite if is_changed else rewrite._replace(function=None)


def _guess(given: Sequence[Place], shapes: Sequence[Shape], result: Shape) -> Place:
    """The dimension of a result that has the same size, and by preference the same position."""
    sizes = [(place.axis, shape[place.axis]) for place, shape in zip(given, shapes, strict=False) if place != NOWHERE]
    matches = [(dim != axis, dim) for axis, size in sizes for dim, other in enumerate(result) if other == size]
    return Place(min(matches)[1]) if matches else NOWHERE


def _leading(given: Sequence[Place], shapes: Sequence[Shape]) -> Place:
    """Weights may be split too. Beside an activation they are the smaller."""
    pairs = [(place, shape) for place, shape in zip(given, shapes, strict=False) if place != NOWHERE]
    return max(pairs, key=lambda pair: (pair[0].is_apart, math.prod(pair[1]), -pair[0].axis))[0]


def _bound(equation: Any, **changes: Any) -> Callable[..., Any]:
    return partial(equation.primitive.bind, **(equation.params | changes))


def _reshape(equation: Any, given: Sequence[Place], shapes: Sequence[Shape]) -> Rewrite | None:
    (place,), (old, new) = given, shapes
    if equation.primitive.name == "reshape" and equation.params["dimensions"] is not None:
        return None
    before, result = math.prod(old[: place.axis]) * place.repeats, NOWHERE
    for axis, size in enumerate(new):
        repeats, rest = divmod(before, math.prod(new[:axis]))
        if not rest and 0 < repeats < size and size % repeats == 0:
            result = Place(axis, repeats)
    return Rewrite(given, [result], lambda x: lax.reshape(x, result.shape(new)))


def _elementwise(equation: Any, given: Sequence[Place], shapes: Sequence[Shape]) -> Rewrite:
    place = _leading(given, shapes)
    return Rewrite([place if shape else NOWHERE for shape in shapes[:-1]], [place], _bound(equation))


def _barrier(equation: Any, given: Sequence[Place], shapes: Sequence[Shape]) -> Rewrite:
    return Rewrite(given, given, _bound(equation))


def _transpose(equation: Any, given: Sequence[Place], shapes: Sequence[Shape]) -> Rewrite:
    (place,), order = given, equation.params["permutation"]
    return Rewrite(given, [place.at(order.index(place.axis))], _bound(equation, permutation=place.dims(order)))


def _broadcast(equation: Any, given: Sequence[Place], shapes: Sequence[Shape]) -> Rewrite:
    (place,), dims = given, equation.params["broadcast_dimensions"]
    result = place.at(dims[place.axis])
    return Rewrite(given, [result], lambda x: lax.broadcast_in_dim(x, result.shape(shapes[-1]), result.dims(dims)))


def _reduce(equation: Any, given: Sequence[Place], shapes: Sequence[Shape]) -> Rewrite:
    (place,), axes = given, equation.params["axes"]
    result = NOWHERE if place.axis in axes else place.at(place.axis - sum(axis < place.axis for axis in axes))
    return Rewrite(given, [result], _bound(equation, axes=place.dims(axes)))


def _dot(equation: Any, given: Sequence[Place], shapes: Sequence[Shape]) -> Rewrite:
    summed, batched = equation.params["dimension_numbers"]
    paired = [(*summed[side], *batched[side]) for side in (0, 1)]
    side = int(given[0] == NOWHERE or (given[1].is_apart and not given[0].is_apart))
    place, operands = given[side], [NOWHERE, NOWHERE]
    operands[side] = place
    if place.axis in paired[side]:
        operands[1 - side] = place.at(paired[1 - side][paired[side].index(place.axis)])
    kept = [(side, dim) for dim in batched[side]]
    kept += [(each, dim) for each in (0, 1) for dim in range(len(shapes[each])) if dim not in paired[each]]
    result = NOWHERE if place.axis in summed[side] else place.at(kept.index((side, place.axis)))
    numbers = tuple(tuple(map(Place.dims, operands, dims)) for dims in (summed, batched))
    return Rewrite(operands, [result], _bound(equation, dimension_numbers=numbers))


def _slice(equation: Any, given: Sequence[Place], shapes: Sequence[Shape]) -> Rewrite | None:
    (place,), starts, ends = given, equation.params["start_indices"], equation.params["limit_indices"]
    steps, inner = equation.params["strides"] or [1] * len(starts), shapes[0][place.axis] // place.repeats
    start, end = starts[place.axis], ends[place.axis]
    if start % inner or end % inner or steps[place.axis] > 1:
        return None if place.is_apart or shapes[1][place.axis] == 1 else Rewrite(given, given)
    bounds = place.entries(starts, start // inner, 0), place.entries(ends, end // inner, inner)
    result = Place(place.axis, (end - start) // inner)
    return Rewrite(given, [result], lambda x: lax.slice(x, *bounds, place.entries(steps, 1, 1)))


def _concatenate(equation: Any, given: Sequence[Place], shapes: Sequence[Shape]) -> Rewrite | None:
    place, dim = _leading(given, shapes), equation.params["dimension"]
    if dim == place.axis:
        return None if place.is_apart else Rewrite([place] * len(given), [place])
    return Rewrite([place] * len(given), [place], _bound(equation, dimension=place.dims([dim])[0]))


def _pad(equation: Any, given: Sequence[Place], shapes: Sequence[Shape]) -> Rewrite | None:
    place, gaps = given[0], equation.params["padding_config"]
    if any(gaps[place.axis]):
        return None
    return Rewrite(given, [place], _bound(equation, padding_config=place.entries(gaps, (0, 0, 0), (0, 0, 0))))


def _update(equation: Any, given: Sequence[Place], shapes: Sequence[Shape]) -> Rewrite | None:
    place = _leading(given, shapes)
    if shapes[0][place.axis] != shapes[1][place.axis]:
        return None

    def update(x: Any, part: Any, *starts: Any) -> Any:
        return equation.primitive.bind(x, part, *place.entries(starts, starts[place.axis], starts[place.axis]))

    return Rewrite([place, place, *given[2:]], [place], update)


_ELEMENTWISE = """
    abs add add_any and atan2 ceil clamp convert_element_type copy cos div eq erf erf_inv erfc exp exp2 expm1 floor ge
    gt integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow reduce_precision rem round rsqrt
    select_n sign sin sqrt square stop_gradient sub tanh xor
"""
_RULES: dict[str, Callable[[Any, Sequence[Place], Sequence[Shape]], Rewrite | None]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **{f"reduce_{name}": _reduce for name in ("sum", "prod", "max", "min", "and", "or")},
    "reshape": _reshape,
    "squeeze": _reshape,
    "optimization_barrier": _barrier,
    "transpose": _transpose,
    "broadcast_in_dim": _broadcast,
    "dot_general": _dot,
    "slice": _slice,
    "concatenate": _concatenate,
    "pad": _pad,
    "dynamic_update_slice": _update,
}
"""A rule that returns None, like a primitive without one, gets its operands merged."""
