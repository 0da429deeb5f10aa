"""The record of what was replayed, what was not, and why."""

import warnings
from dataclasses import dataclass, field


class Unreplayable(Exception):
    """A step cannot be shown to give the same result when replayed.

    `reason` continues a sentence that begins with the location, and `remedy` is a whole sentence.
    """

    def __init__(self, reason: str, location: str | None = None, remedy: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.location = location
        self.remedy = remedy

    def fresh(self) -> "Unreplayable":
        """A copy without a traceback, which can be kept without keeping tensors alive."""
        return Unreplayable(self.reason, self.location, self.remedy)


@dataclass(frozen=True)
class Fallback:
    """One cause of tracing."""

    reason: str
    location: str
    """The file and line, as `path:line`."""
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.location} {self.reason}. {self.remedy}".rstrip()


@dataclass
class Report:
    """What a strategy has done since it was made."""

    replayed_steps: int = 0
    """Training batches whose forward and backward passes ran as a cached program."""
    traced_steps: int = 0
    """Training batches that were traced in Python."""
    compiles: int = 0
    """Programs that the device compiled, in all loops."""
    fallbacks: list[Fallback] = field(default_factory=list)
    """Why steps were traced, each cause once."""
    notes: list[Fallback] = field(default_factory=list)
    """Why parts of replayed steps, such as an optimizer's update, were traced."""

    def __str__(self) -> str:
        rows = [
            ("replayed steps", self.replayed_steps),
            ("traced steps", self.traced_steps),
            ("compiles", self.compiles),
            *(("fallback", fallback) for fallback in self.fallbacks),
            *(("note", note) for note in self.notes),
        ]
        return "\n".join(f"{name:<16}{value}" for name, value in rows)


def record_fallback(report: Report, cause: Unreplayable, step_name: str, step_location: str) -> None:
    """Add a cause to the report, with a warning the first time."""
    fallback = Fallback(cause.reason, cause.location or step_location, cause.remedy)
    if fallback not in report.fallbacks:
        report.fallbacks.append(fallback)
        message = f"{fallback.location} {fallback.reason}, so {step_name} is traced, not replayed, which is slower."
        warnings.warn(f"{message} {fallback.remedy}".rstrip(), stacklevel=1)


def refusal(cause: Unreplayable, step_name: str, step_location: str) -> RuntimeError:
    """The error for replay="require"."""
    remedy = f"{cause.remedy} Or pass" if cause.remedy else "Pass"
    return RuntimeError(
        f"replay='require', but {step_name} cannot be replayed: {cause.location or step_location} {cause.reason}. "
        f"{remedy} replay=True to trace such steps."
    )
