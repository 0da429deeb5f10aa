"""What preflight has found."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from sparkgap.report.record import Fallback


@dataclass
class Preflight:
    """One training step on one slice. Bytes and FLOPs are those of one chip."""

    tpu: str
    chips: int
    batch_size: int | None
    global_batch_size: int | None
    fits: bool
    hbm_bytes: int
    """The sum of the next four. If the step does not fit, it needs at least this much."""
    parameter_bytes: int
    optimizer_bytes: int
    temporary_bytes: int
    other_bytes: int
    """Gradients, buffers, the batch, padding and code."""
    hbm_limit_bytes: int
    excess_bytes: int
    aliased_bytes: int | None
    """Results that reuse the buffers of donated inputs. Like the next two, it is None if the compiler gave up."""
    flops: float | None
    min_step_seconds: float | None
    """A lower bound, from the chip's published peak and bandwidth. A real step takes longer."""
    fallbacks: list[Fallback] = field(default_factory=list)
    """What would stop replay."""
    notes: list[Fallback] = field(default_factory=list)
    """What else would be slow."""
    cpu_operators: list[str] = field(default_factory=list)
    remedies: list[str] = field(default_factory=list)
    max_batch_size: int | None = None
    """Set by a search, whose other figures are for this size. 0 means that not even one sample fits."""

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    def __str__(self) -> str:
        return table([self])

    def _cells(self) -> dict[str, str]:
        cells = {
            "": self.tpu,
            "verdict": "fits" if self.fits else f"{_size(self.excess_bytes)} too big",
            "chips": str(self.chips),
            "batch size, global": f"{self.batch_size}, {self.global_batch_size}" if self.batch_size else "unknown",
            "memory per chip": f"{_size(self.hbm_bytes)} of {_size(self.hbm_limit_bytes)}",
            "  parameters": _size(self.parameter_bytes),
            "  optimizer state": _size(self.optimizer_bytes),
            "  temporaries": _size(self.temporary_bytes),
            "  gradients and other": _size(self.other_bytes),
            "FLOPs per step and chip": "unknown" if self.flops is None else f"{self.flops:.3g}",
            "step time, lower bound": "unknown"
            if self.min_step_seconds is None
            else f"{self.min_step_seconds * 1e3:.3g} ms",
        }
        return cells if self.max_batch_size is None else {**cells, "largest batch size": str(self.max_batch_size)}


def table(results: Sequence[Preflight]) -> str:
    """One column for each result, and below them what is slow and what would help."""
    columns = [result._cells() for result in results]
    widths = [max(map(len, column.values())) + 3 for column in columns]
    lines = [
        f"{row:<26}" + "".join(f"{column[row]:<{width}}" for column, width in zip(columns, widths, strict=True))
        for row in columns[0]
    ]
    remarks = []
    for result in results:
        remarks += [f"Not replayed: {fallback}" for fallback in result.fallbacks]
        remarks += [f"Slow: {note}" for note in result.notes]
        remarks += [f"Runs on the CPU: {name}" for name in result.cpu_operators]
        remarks += [f"To fit {result.tpu}: {remedy}" for remedy in result.remedies]
    return "\n".join([*map(str.rstrip, lines), *([""] if remarks else []), *dict.fromkeys(remarks)])


def _size(count: int) -> str:
    power = min(3, max(1, (count.bit_length() - 1) // 10))
    return f"{count / 1024**power:.2f} {'KMG'[power - 1]}iB"
