"""The runs that a verdict takes: the real one, one with the same draws if it draws, and one to find a fault."""

import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch

from sparkgap.comparison import gaps, runs
from sparkgap.comparison.batches import Batches
from sparkgap.comparison.draws import Endless
from sparkgap.comparison.gaps import LIMIT, Gap
from sparkgap.comparison.runs import Follower, Reference, Run
from sparkgap.dry_run.call import package_for
from sparkgap.report.record import Report


class Unfit(Exception):
    """What `build` returns cannot be compared."""


class DeviceFailed(Exception):
    """Training raised an error on the device, and none on the CPU."""


@dataclass
class Verdict:
    gap: Gap
    """The largest."""
    device_seconds: float
    cpu_seconds: float
    report: Report | None
    has_same_draws: bool = False
    """Whether the comparison needed them."""
    culprit: str | None = None
    """After a mismatch, where it begins."""
    doubt: str | None = None
    """Why the gap says nothing about the device."""


class Comparison:
    def __init__(self, build: Callable[[], tuple[Any, Any]], accelerator: str, steps: int) -> None:
        self._build, self._accelerator, self._steps = build, accelerator, steps
        self._batches = Batches(steps)
        self._first_weights: gaps.Tensors | None = None
        self._report: Report | None = None

    def verdict(self) -> Verdict:
        run = self._pair(self._steps)
        verdict = Verdict(_largest(run), _per_step(run), _per_step(run.reference), self._report)
        start, *_, end = run.reference.random_states
        # A generator of the user's own leaves no trace in torch's, so any mismatch gets the second look.
        if verdict.gap.size > LIMIT or not torch.equal(start, end):
            del run
            verdict.has_same_draws = True
            try:
                run = self._pair(self._steps, same_draws=True)
            except Endless as error:
                verdict.doubt = f"the random draws could not be matched: {error}. Switch that draw off in build()."
                return verdict
            verdict.gap = _largest(run)
        if verdict.gap.size > LIMIT:
            first = next(gap for gap in run.gaps if gap.size > LIMIT)
            verdict.doubt = _unmatched_draws(run, first.step)
            del run
            verdict.culprit = self._culprit(first)
        else:
            verdict.doubt = _nothing_to_compare(run.reference)
        return verdict

    def _culprit(self, first: Gap) -> str:
        run = self._pair(first.step, same_draws=True, probes_last=True)
        if found := run.probes.first_difference(run.reference.probes):
            return f"The first module to differ is {found} at step {first.step}."
        if self._report and _largest(run).size <= LIMIT:
            return (
                f"The first gap is {first}. Without replay all modules agree, so the fault lies in replay: "
                "pass replay=False to the strategy."
            )
        return (
            f"The first gap is {first}. The outputs and gradients of all modules agree, so it arises outside them, "
            "as in the optimizer, a buffer or a term of the loss."
        )

    def _pair(self, steps: int, same_draws: bool = False, probes_last: bool = False) -> Follower:
        reference = Reference(steps, same_draws, probes_last)
        self._fit(reference)
        follower = Follower(reference, steps, same_draws, probes_last)
        self._fit(follower, replay=not probes_last)
        return follower

    def _fit(self, run: Run, replay: bool = True) -> None:
        runs.seed()
        module, data = self._build()
        self._check_start(module)
        package, strategy = package_for(module), None
        if isinstance(run, Follower):
            accelerator = import_module(f"{package}.plugins.accelerator").class_of(self._accelerator)()
            options = {"replay": replay} if accelerator.backend.always_compiles else {}
            strategy = import_module(f"{package}.plugins.trainer.choices").CHOICES.single(accelerator, **options)
        flags = {"strategy": strategy} if strategy else {"accelerator": "cpu"}
        namespace = import_module(f"{package}.plugins.namespace").pytorch
        torch.set_float32_matmul_precision("highest")
        try:
            with tempfile.TemporaryDirectory() as folder:
                run.fit(namespace, module, self._batches.for_fit(data), devices=1, default_root_dir=folder, **flags)
        except Endless:
            raise
        except Exception as error:
            if strategy:
                raise DeviceFailed(f"{type(error).__name__}: {error}") from error
            raise Unfit(f"{type(module).__name__} does not train on the CPU: {error!r}. Mend that first.") from error
        if strategy and options:
            self._report = strategy.report()

    def _check_start(self, module: Any) -> None:
        if name := next((name for name, weight in runs.weights_of(module) if weight.is_meta), None):
            raise Unfit(f"{name!r} is on the meta device, and has no values to train. Build the module on the CPU.")
        weights = runs.copies(runs.weights_of(module))
        if self._first_weights is None:
            self._first_weights = weights
        for name, weight in self._first_weights.items():
            if gaps.relative(weights.get(name), weight):
                raise Unfit(
                    f"{name!r} has other values at each call of the function. Make a new module in each call, and "
                    "seed any generator but those of torch, NumPy and `random`."
                )


def _largest(run: Follower) -> Gap:
    return max(run.gaps, key=lambda gap: gap.size)


def _per_step(run: Run) -> float:
    """The first two steps compile."""
    return statistics.median(run.seconds[2:] or run.seconds[-1:])


def _unmatched_draws(run: Follower, step: int) -> str | None:
    """Draws that `SameDraws` leaves alone agree only if both sides take the same from the host's generator."""
    if torch.equal(run.random_states[step], run.reference.random_states[step]):
        return None
    return (
        "the random draws could not be matched: the two sides took different amounts from torch's generator. "
        "Switch that draw off in build()."
    )


def _nothing_to_compare(reference: Reference) -> str | None:
    for step, state in enumerate(reference.states):
        if state.loss is not None and not state.loss.isfinite().all():
            loss = state.loss.sum().item()
            return f"the loss is {loss} at step {step}, on the CPU too. Return data on which it stays finite."
    return None
