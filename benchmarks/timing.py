"""Measure contenders, each in a process of its own.

A run's figure is the median time of its steps, less those of the warm-up. The loss is read after every step, so queued
work counts. The contenders take turns for several runs, so that a slow minute of the machine falls on all of them.
"""

import gc
import multiprocessing
import resource
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from typing import NamedTuple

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


def take_turns(names: Sequence[str], workload: str, steps: int, runs: int) -> dict[str, Figures]:
    """The time per step is that of the median run. The other figures are of the first."""
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
        rounds = [
            {name: process.submit(run_once, name, workload, steps).result() for name, process in processes.items()}
            for _ in range(runs)
        ]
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
