"""What the two child processes are asked, and what they answer. Neither imports the other's libraries."""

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
    """StableHLO for one device, on the global batch."""
    specs: list[Spec]
    """How each argument lies on the mesh."""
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
