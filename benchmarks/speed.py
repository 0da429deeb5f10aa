"""Time per training step: sparkgap against stock Lightning on XLA's CPU backend, each in a process of its own.

A run is 80 steps, and its figure is their median, less 8 of warm-up. The loss is read after every step, so queued work
counts. The contenders take turns for several runs, so that a slow minute of the machine falls on all of them, and
the table has the median run. Exits with 1 if the final losses disagree or a target is missed.
"""

import argparse
import math
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import contenders
import lightning as L
from workloads import NAMES, Workload

STEPS, WARM_UP = 80, 8
TARGETS = {"mlp": 4.0, "deep": 12.0, "gpt": 2.2, "cnn": 2.7}
LOSS_TOLERANCE = 1e-3


class Clock(L.Callback):
    def __init__(self) -> None:
        self.times: list[float] = []
        self.loss = math.nan

    def on_train_batch_end(self, trainer: L.Trainer, module: L.LightningModule, outputs: Any, *_: Any) -> None:
        self.loss = outputs["loss"].item()
        self.times.append(time.perf_counter())


def measure(contender: str, workload: str) -> dict[str, float]:
    clock = Clock()
    contenders.trainer(contender, clock).fit(Workload(workload, STEPS))
    steps = [end - start for start, end in pairwise(clock.times[WARM_UP - 1 :])]
    return {"ms": 1000 * statistics.median(steps), "loss": clock.loss}


def take_turns(names: tuple[str, ...], workload: str, runs: int) -> list[dict[str, float]]:
    """Return the median run of each contender."""
    with ExitStack() as stack:
        processes = [stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for _ in names]
        rounds = [
            [process.submit(measure, name, workload).result() for name, process in zip(names, processes, strict=True)]
            for _ in range(runs)
        ]
    return [sorted(results, key=lambda run: run["ms"])[runs // 2] for results in zip(*rounds, strict=True)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=NAMES, help=f"any of {', '.join(NAMES)}")
    parser.add_argument("--runs", type=int, default=5, help="runs of each contender")
    arguments = parser.parse_args()
    print(f"{'workload':<10}{'stock ms':>10}{'sparkgap ms':>13}{'ratio':>8}{'target':>8}{'stock loss':>12}{'loss':>10}")
    passed = True
    for workload in arguments.workloads:
        stock, ours = take_turns(("stock", "sparkgap"), workload, arguments.runs)
        ratio = stock["ms"] / ours["ms"]
        faults = [] if ratio >= TARGETS[workload] else ["TOO SLOW"]
        if not math.isclose(stock["loss"], ours["loss"], rel_tol=LOSS_TOLERANCE, abs_tol=LOSS_TOLERANCE):
            faults.append("LOSSES DIFFER")
        passed &= not faults
        print(
            f"{workload:<10}{stock['ms']:>10.1f}{ours['ms']:>13.1f}{ratio:>7.1f}x{TARGETS[workload]:>7.1f}x"
            f"{stock['loss']:>12.4f}{ours['loss']:>10.4f}  {', '.join(faults)}".rstrip(),
            flush=True,
        )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
