"""Measure contenders, each in a process of its own.

A run's figure is the median time of its steps, less those of the warm-up. The loss is read after every step, so queued
work counts. The contenders take turns for several runs, so that a slow minute of the machine falls on all of them.
"""

import compileall
import gc
import json
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]
TORCH_XLA_PEERS = ("stock", "openxla", "hand-written")
WARM_UP = 8


class Figures(NamedTuple):
    step_ms: float
    host_ms: float
    """The processor time of the thread that runs the loop, which leaves out its waits for the device."""
    first_step_s: float
    """From the start of training in a new process, with the libraries imported and the model built."""
    tenth_step_s: float
    end_s: float
    """From the last step until the contender returns."""
    peak_mb: float
    loss: float
    state_share: float
    """The part of the parameters and the optimizer's state that one device holds."""


class Target(NamedTuple):
    name: str
    value: float
    least: float = 0.0
    most: float = math.inf

    @property
    def is_met(self) -> bool:
        return self.least <= self.value <= self.most

    def __str__(self) -> str:
        bound = f"at least {self.least:g}" if self.least else f"at most {self.most:g}"
        return f"{'ok' if self.is_met else 'MISSED':<8}{self.name:<58}{self.value:>8.3g}  {bound}"


def median_step(times: Sequence[float]) -> float:
    """The seconds per step, given the time at the end of each."""
    return statistics.median(end - begin for begin, end in pairwise(times[WARM_UP - 1 :]))


def run_once(contender: str, name: str, steps: int) -> Figures:
    import contenders  # The libraries are those of this process's environment.
    import workloads

    if contender in TORCH_XLA_PEERS:
        import torch_xla_peers as contenders
    elif "jax" in contender:
        import jax_peer as contenders
    gc.collect()  # The last run's model is in a cycle with its Trainer.
    workload, losses, times, host_times = workloads.make(name, steps), [], [], []

    def tick(loss: Any) -> None:
        losses.append(loss.item())
        times.append(time.perf_counter())
        host_times.append(time.thread_time())

    start = time.perf_counter()
    share = contenders.CONTENDERS[contender](workload, tick)
    seconds = times[0] - start, times[9] - start, time.perf_counter() - times[-1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    # ResNet magnifies rounding. By its last step, the CPU's own loss varies by 0.002 with the number of threads.
    loss = losses[2 if name == "resnet18" else -1]
    return Figures(1000 * median_step(times), 1000 * median_step(host_times), *seconds, peak, loss, share or 1.0)


@contextmanager
def _process(contender: str, source: Path | None, cache: str | None = None) -> Iterator[Callable[[str, int], Figures]]:
    """It runs in the environment of its engine, by default with an empty cache of compiled programs."""
    is_old = source is not None and not (source / "sparkgap" / "engines" / "jax").exists()
    on_torch_xla = is_old or contender in (*TORCH_XLA_PEERS, "sparkgap-torch_xla")
    python = Path(f"{sys.prefix}-xla", "bin", "python") if on_torch_xla else sys.executable
    source = source or ROOT / "src"
    compileall.compile_dir(source, quiet=1)  # As pip has done for the peers' libraries.
    command = [python, __file__, "sparkgap" if "@" in contender else contender, source]

    def run(workload: str, steps: int) -> Figures:
        print(workload, steps, file=child.stdin, flush=True)
        if not (answer := child.stdout.readline()):
            raise RuntimeError(f"{contender} has failed on {workload}, with the error above.")
        return Figures(*json.loads(answer))

    with tempfile.TemporaryDirectory() as empty:
        hub = os.environ.get("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")))
        variables = {**os.environ, "PYTHONPATH": str(source), "XDG_CACHE_HOME": cache or empty, "HF_HOME": hub}
        with subprocess.Popen(
            command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as child:
            yield run


def _serve(contender: str, source: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for workload, steps in map(str.split, sys.stdin):
        figures = run_once(contender, workload, int(steps))
        for key, module in list(sys.modules.items()):
            if key.partition(".")[0] == "sparkgap" and not Path(module.__file__).is_relative_to(source):
                raise RuntimeError(f"{contender} imported {module.__file__}, which is not in {source}.")
        print(json.dumps(figures), file=answers, flush=True)


def take_turns(
    names: Sequence[str], workload: str, steps: int, runs: int, sources: Mapping[str, Path] | None = None
) -> dict[str, Figures]:
    """The times per step are those of the median run. The other figures are of the first.

    A name in `sources` stands for sparkgap as it is in that folder.
    """
    with ExitStack() as stack:
        runners = {name: stack.enter_context(_process(name, (sources or {}).get(name))) for name in names}
        rounds = [{name: run(workload, steps) for name, run in runners.items()} for _ in range(runs)]
    return {
        name: rounds[0][name]._replace(
            step_ms=statistics.median(figures[name].step_ms for figures in rounds),
            host_ms=statistics.median(figures[name].host_ms for figures in rounds),
        )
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


def warm_share(workload: str) -> float:
    """The time to the tenth step in a process that finds an earlier one's programs on disk, over that one's time."""
    seconds = []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            with _process("sparkgap", None, cache) as run:
                seconds.append(run(workload, 12).tenth_step_s)
    return seconds[1] / seconds[0]


if __name__ == "__main__":
    _serve(*sys.argv[1:])
