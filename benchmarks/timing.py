"""Measure contenders, each in a process of its own.

A run's figure is the median time of its steps, less those of the warm-up. The loss is read after every step, so queued
work counts. The contenders take turns for several runs, so that a slow minute of the machine falls on all of them.
"""

import gc
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import contenders
import torch
import workloads

WARM_UP = 8


class Figures(NamedTuple):
    step_ms: float
    first_step_s: float
    """From the start of training in a new process, with the libraries imported and the model built."""
    tenth_step_s: float
    peak_mb: float
    loss: float
    state_share: float
    """The part of the parameters and the optimizer's state that one device holds."""


def median_step(times: Sequence[float]) -> float:
    """The seconds per step, given the time at the end of each."""
    return statistics.median(end - begin for begin, end in pairwise(times[WARM_UP - 1 :]))


def run_once(contender: str, name: str, steps: int) -> Figures:
    gc.collect()  # The last run's model is in a cycle with its Trainer.
    workload, losses, times = workloads.make(name, steps), [], []

    def tick(loss: torch.Tensor) -> None:
        losses.append(loss.item())
        times.append(time.perf_counter())

    start = time.perf_counter()
    share = {**contenders.CONTENDERS, **contenders.ON_MESH}[contender](workload, tick)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return Figures(1000 * median_step(times), times[0] - start, times[9] - start, peak, losses[-1], share or 1.0)


def _run_from(source: Path | None, contender: str, name: str, steps: int) -> Figures:
    figures = run_once("sparkgap" if source else contender, name, steps)
    for key, module in list(sys.modules.items()):
        if source and key.partition(".")[0] == "sparkgap" and not Path(module.__file__).is_relative_to(source):
            raise RuntimeError(f"{contender} imported {module.__file__}, which is not in {source}. Check PYTHONPATH.")
    return figures


def take_turns(
    names: Sequence[str], workload: str, steps: int, runs: int, sources: Mapping[str, Path] | None = None
) -> dict[str, Figures]:
    """The time per step is that of the median run. The other figures are of the first.

    A name in `sources` stands for sparkgap as it is in that folder.
    """

    def run(name: str) -> Figures:
        source = (sources or {}).get(name)
        # A process starts at its first task, with a copy of this one's path.
        with mock.patch.object(sys, "path", [str(source), *sys.path] if source else sys.path):
            return processes[name].submit(_run_from, source, name, workload, steps).result()

    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
        rounds = [{name: run(name) for name in names} for _ in range(runs)]
    return {
        name: rounds[0][name]._replace(step_ms=statistics.median(figures[name].step_ms for figures in rounds))
        for name in names
    }


def with_median_starts(figures: dict[str, Figures], workload: str, runs: int) -> dict[str, Figures]:
    """A process starts only once, so a median of the times to the first steps takes further processes."""
    starts = {name: [first] for name, first in figures.items()}
    for _ in range(runs - 1):
        for name in figures:
            starts[name] += take_turns([name], workload, steps=12, runs=1).values()
    return {
        name: figures[name]._replace(
            first_step_s=statistics.median(start.first_step_s for start in starts[name]),
            tenth_step_s=statistics.median(start.tenth_step_s for start in starts[name]),
        )
        for name in figures
    }
