"""Keep a dimension that is split among devices from being merged into the one before it.

torch joins time and batch into rows for each linear layer. If time comes first, as within `nn.MultiheadAttention`, XLA
cannot say how those rows lie, and each device computes all of them. So the split dimension is followed through a traced
program, and the operators after such a reshape work on both dimensions. An array differs from the program's own only by
a reshape, so a wrong guess at the dimension's place costs time and changes no result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Literal
from jax.sharding import NamedSharding

from sparkgap.engines.jax import places
from sparkgap.engines.jax.arrays import Array
from sparkgap.engines.jax.places import NOWHERE, Place, Rewrite

_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
"""The primitives that are looked into, each with the parameter that holds its program."""


def avoided(program: Any, shardings: Sequence[Any]) -> Callable[..., list[Array]] | None:
    """Given a closed jaxpr and how its arguments lie, return a function with its results, or None if it needs none."""
    given = tuple(map(_place, shardings))
    function = _Follower().follow(program, given).function if set(given) - {NOWHERE} else None
    if function is None:
        return None
    shapes = [result.aval.shape for result in program.jaxpr.outvars]
    return lambda *arrays: list(map(lax.reshape, function(*arrays), shapes))


def _place(sharding: Any) -> Place:
    spec = sharding.spec if isinstance(sharding, NamedSharding) else ()
    return next((Place(axis) for axis, names in enumerate(spec) if names), NOWHERE)


class _Follower:
    def __init__(self) -> None:
        self.follow = functools.cache(self._follow)

    def _follow(self, program: Any, given: tuple[Place, ...]) -> Rewrite:
        found, rewrites = dict(zip(program.jaxpr.invars, given, strict=True)), []

        def places_of(variables: Sequence[Any]) -> tuple[Place, ...]:
            return tuple(NOWHERE if isinstance(each, Literal) else found.get(each, NOWHERE) for each in variables)

        for equation in program.jaxpr.eqns:
            operands, inner = places_of(equation.invars), _CALLS.get(equation.primitive.name)
            rewrites.append(self.follow(equation.params[inner], operands) if inner else places.of(equation, operands))
            found.update(zip(equation.outvars, rewrites[-1].results, strict=True))
        is_changed = any(each.function for each in rewrites) or any(place.is_apart for place in given)
        function = functools.partial(_run, program, rewrites) if is_changed else None
        return Rewrite(given, places_of(program.jaxpr.outvars), function)


def _run(program: Any, rewrites: Sequence[Rewrite], *arrays: Array) -> list[Array]:
    jaxpr = program.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arrays], strict=True))

    def read(variable: Any, shape: tuple[int, ...] | None = None) -> Array:
        array = variable.val if isinstance(variable, Literal) else values[variable]
        return array if shape in (None, jax.numpy.shape(array)) else lax.reshape(array, shape)

    for equation, (operands, _, function) in zip(jaxpr.eqns, rewrites, strict=True):
        if function:
            pairs = zip(equation.invars, operands, strict=True)
            results = function(*(read(each, place.shape(each.aval.shape)) for each, place in pairs))
        else:
            own = list(dict.fromkeys(each for each in equation.invars if not isinstance(each, Literal)))
            alone = jaxpr.replace(constvars=[], invars=own, outvars=equation.outvars, eqns=[equation])
            results = jax.core.eval_jaxpr(alone, [], *(read(each, each.aval.shape) for each in own))
        values.update(zip(equation.outvars, results if isinstance(results, Sequence) else [results], strict=True))
    return list(map(read, jaxpr.outvars))
