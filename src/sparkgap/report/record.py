"""The record of what was replayed, what was not, and where the time went."""

import json
from dataclasses import asdict, dataclass, field

_ROWS_PER_KIND = 12


class Unreplayable(Exception):
    """A step cannot be shown to give the same result when replayed.

    `reason` continues a sentence that begins with the location, and `remedy` is a whole sentence.
    """

    def __init__(self, reason: str, location: str | None = None, remedy: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.location = location
        self.remedy = remedy
        self.is_explained = False
        """Whether the user has been told already, in other words."""

    @classmethod
    def by_compiler(cls, error: Exception) -> "Unreplayable":
        return cls(f"cannot be compiled ({str(error).partition(chr(10))[0][:200]})")

    def fresh(self) -> "Unreplayable":
        """A copy without a traceback, which can be kept without keeping tensors alive."""
        copy = Unreplayable(self.reason, self.location, self.remedy)
        copy.is_explained = self.is_explained
        return copy


@dataclass(frozen=True)
class Fallback:
    """One cause of a slow path."""

    reason: str
    location: str
    """The file and line, as `path:line`."""
    remedy: str = ""
    milliseconds: float = field(default=0.0, compare=False)
    """For a break between pieces: the host's work there, for each step that ran in pieces."""

    def __str__(self) -> str:
        cost = f", at about {self.milliseconds:.1f} ms a step" if self.milliseconds >= 0.05 else ""
        return f"{self.location} {self.reason}{cost}. {self.remedy}".rstrip()


@dataclass(frozen=True)
class Compile:
    """One program that the device compiled."""

    seconds: float
    cause: str


@dataclass
class Report:
    """What a strategy has done since it was made."""

    replayed_steps: int = 0
    """Training batches whose forward and backward passes ran as a cached program."""
    traced_steps: int = 0
    """Training batches that were traced in Python."""
    replayed_evaluation_steps: int = 0
    """The same for the batches of validation, test and predict."""
    traced_evaluation_steps: int = 0
    compiles: int = 0
    """Programs that the device compiled, in all loops."""
    compile_events: list[Compile] = field(default_factory=list)
    """Those compiles in order, up to the first thousand."""
    fallbacks: list[Fallback] = field(default_factory=list)
    """Why steps were not replayed whole: each cause once, the dearest first."""
    notes: list[Fallback] = field(default_factory=list)
    """What else is slow, such as a traced optimizer update or a shape that keeps changing."""
    host_reads: dict[str, int] = field(default_factory=dict)
    """How often each line made the host wait for a device value."""
    cpu_operators: dict[str, int] = field(default_factory=dict)
    """How often each operator that the device lacks was computed on the host."""
    compile_seconds: float = 0.0
    """Time spent preparing programs, Dynamo's analysis included."""
    data_seconds: float = 0.0
    """Time spent waiting for the loaders."""
    step_seconds: float = 0.0
    """The rest of the run: steps, hooks and logging."""
    engine: str = ""
    """What ran the programs: "jax", "torch_xla", "hpu_backend" or "tpu". It is empty until a run has started."""
    pieced_steps: int = 0
    """Training batches that ran as compiled pieces, with Python between them."""
    pieced_evaluation_steps: int = 0

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    def __str__(self) -> str:
        times = {
            "compiling": self.compile_seconds,
            "waiting for data": self.data_seconds,
            "stepping": self.step_seconds,
        }
        total = sum(times.values()) or 1
        sections: dict[str, list[object]] = {
            "engine": [self.engine] if self.engine else [],
            "replayed steps": [f"{self.replayed_steps} training, {self.replayed_evaluation_steps} evaluation"],
            "steps in pieces": [f"{self.pieced_steps} training, {self.pieced_evaluation_steps} evaluation"],
            "traced steps": [f"{self.traced_steps} training, {self.traced_evaluation_steps} evaluation"],
            "time": [f"{seconds:.2f} s {name} ({seconds / total:.0%})" for name, seconds in times.items()],
            "compiles": [self.compiles, *(f"{event.seconds:.2f} s  {event.cause}" for event in self.compile_events)],
            "fallbacks": [*self.fallbacks],
            "notes": [*self.notes],
            "host reads": _by_count(self.host_reads),
            "CPU operators": _by_count(self.cpu_operators),
        }
        lines = []
        for name, rows in sections.items():
            if len(rows) > _ROWS_PER_KIND + 1:
                rows = [*rows[:_ROWS_PER_KIND], f"and {len(rows) - _ROWS_PER_KIND} more, listed by to_json()"]
            lines += [f"{'' if index else name:<16}{row}" for index, row in enumerate(rows)]
        return "\n".join(lines)


def _by_count(counts: dict[str, int]) -> list[object]:
    return [f"{count} x {name}" for name, count in sorted(counts.items(), key=lambda item: -item[1])]
