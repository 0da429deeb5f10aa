"""A step as preflight's two child processes see it. Neither imports the other's libraries, so torch is not named."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from sparkgap.cluster.spec import Spec

PIN = "sparkgap_layout"
"""A custom call that asks for the layout in its configuration. Outside SPMD mode, torch_xla cannot write XLA's own."""


class Refusal(Exception):
    """Raised in the child, it reaches the caller as a ValueError, without the child's traceback."""


class Settings(NamedTuple):
    precision: str
    sharding: str
    mesh: Any
    rules: Any
    chips: int
    matmul_precision: str


class Program(NamedTuple):
    text: str
    """StableHLO, on the global batch."""
    specs: list[Spec] | None
    """How each argument lies on the mesh, or None if the text says so itself, for the partitioner Shardy."""
    aliases: dict[int, int]
    """The result that takes over each donated argument."""
    idle_bytes: int
    """The state on one chip that this program does not use."""
    argument_bytes: int


class Step(NamedTuple):
    programs: list[Program]
    mesh: dict[str, int]
    parameter_bytes: int
    optimizer_bytes: int
    report: Any


class Verdict(NamedTuple):
    """The compiler's figures for one program on one chip."""

    used: int
    temporaries: int
    compiled: bool = False
    aliased: int = 0
    flops: float = 0.0
    traffic: int = 0
    """The bytes of arguments and results, each of which crosses the memory bus at least once."""


class Held(NamedTuple):
    """A tensor that training keeps on the devices."""

    tensor: Any
    spec: Spec
    stays: bool
    """Whether it takes memory during programs that do not use it."""


def bytes_per_chip(tensor: Any, spec: Spec, mesh: Mapping[str, int]) -> int:
    ways = [math.prod(mesh[axis] for axis in axes) for axes in spec] or [1] * tensor.dim()
    return math.prod(-(-size // way) for size, way in zip(tensor.shape, ways, strict=True)) * tensor.element_size()
