"""Measure contenders, each in a process of its own.

The contenders train side by side and take turns, so that a slow second of the machine falls on all of them.
A turn's figure is the median time of its steps, less those of the warm-up. The loss is read after every step, so queued
work counts.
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
VENDORS = ("hpu", "torch_tpu")
TURN, WARM_UP = 20, 8
"""In steps. Each turn warms up, since the other contenders have had the processor's caches."""


class Entry(NamedTuple):
    contender: str
    workload: str
    source: Path | None = None
    """Another folder to import sparkgap from."""


class Figures(NamedTuple):
    turns_ms: list[float]
    """The time per step in each turn."""
    host_turns_ms: list[float]
    """The same for the processor time of the thread that runs the loop, which leaves out its waits for the device."""
    first_step_s: float
    """From the start of training in a new process, with the libraries imported and the model built."""
    tenth_step_s: float
    end_s: float
    """From the last step until the contender returns."""
    peak_mb: float
    losses: list[float]
    state_share: float
    """The part of the parameters and the optimizer's state that one device holds."""

    @property
    def step_ms(self) -> float:
        return statistics.median(self.turns_ms)

    @property
    def host_ms(self) -> float:
        return statistics.median(self.host_turns_ms)

    def over(self, other: "Figures") -> float:
        """The time per step, over the other's."""
        return ratio(self.turns_ms, other.turns_ms)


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


def ratio(turns: Sequence[float], others: Sequence[float]) -> float:
    """Each turn is compared with the other contender's of the same round."""
    return statistics.median(one / other for one, other in zip(turns, others, strict=True))


def _by_turn(times: Sequence[float]) -> list[float]:
    return [1000 * median_step(times[start : start + TURN]) for start in range(0, len(times), TURN)]


def _train(contender: str, name: str, steps: int, pause: Callable[[], None]) -> Figures:
    import contenders  # The libraries are those of this process's environment.
    import workloads

    if contender in TORCH_XLA_PEERS:
        import torch_xla_peers as contenders
    elif "jax" in contender:
        import jax_peer as contenders
    elif contender in VENDORS:
        import vendor_contenders as contenders
    gc.collect()  # The last run's model is in a cycle with its Trainer.
    workload, losses, times, host_times = workloads.make(name, steps), [], [], []

    def tick(loss: Any) -> None:
        losses.append(loss.item())
        times.append(time.perf_counter())
        host_times.append(time.thread_time())
        if len(times) % TURN == 0 and len(times) < steps:
            pause()

    start = time.perf_counter()
    share = contenders.CONTENDERS[contender](workload, tick)
    seconds = times[0] - start, times[9] - start, time.perf_counter() - times[-1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return Figures(_by_turn(times), _by_turn(host_times), *seconds, peak, losses, share or 1.0)


@contextmanager
def _process(entry: Entry, steps: int, cache: str | None = None) -> Iterator[Callable[[], Figures | None]]:
    """Gives a function that has the entry take a turn, and returns the figures after a run's last.

    It runs in the environment of its engine, by default with an empty cache of compiled programs.
    """
    contender, workload, source = entry
    is_old = source is not None and not (source / "sparkgap" / "engines" / "jax").exists()
    on_torch_xla = is_old or contender in (*TORCH_XLA_PEERS, "sparkgap-torch_xla")
    python = Path(f"{sys.prefix}-xla", "bin", "python") if on_torch_xla else sys.executable
    source = source or ROOT / "src"
    compileall.compile_dir(source, quiet=1)  # As pip has done for the peers' libraries.
    command = [python, __file__, contender, workload, str(steps), source]

    def take_turn() -> Figures | None:
        print(file=child.stdin, flush=True)
        if not (answer := child.stdout.readline()):
            raise RuntimeError(f"{contender} has failed on {workload}, with the error above.")
        figures = json.loads(answer)
        return figures and Figures(*figures)

    with tempfile.TemporaryDirectory() as empty:
        hub = os.environ.get("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")))
        variables = {**os.environ, "PYTHONPATH": str(source), "XDG_CACHE_HOME": cache or empty, "HF_HOME": hub}
        with subprocess.Popen(
            command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as child:
            yield take_turn


def _serve(contender: str, workload: str, steps: str, source: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def answer(figures: Figures | None = None) -> None:
        """Wait for the next turn."""
        print(json.dumps(figures), file=answers, flush=True)
        if not sys.stdin.readline():
            sys.exit()

    sys.stdin.readline()
    while True:
        figures = _train(contender, workload, int(steps), answer)
        for key, module in list(sys.modules.items()):
            if key.partition(".")[0] == "sparkgap" and not Path(module.__file__).is_relative_to(source):
                raise RuntimeError(f"{contender} imported {module.__file__}, which is not in {source}.")
        answer(figures)


def take_turns(entries: Mapping[str, Entry], steps: int, runs: int, cache: str | None = None) -> dict[str, Figures]:
    """The turns are those of all runs. The other figures are of the first."""
    with ExitStack() as stack:
        turns = {name: stack.enter_context(_process(entry, steps, cache)) for name, entry in entries.items()}
        rounds = [{name: turn() for name, turn in turns.items()} for _ in range(runs * math.ceil(steps / TURN))]
    by_run = {name: [figures[name] for figures in rounds if figures[name]] for name in entries}
    return {
        name: each[0]._replace(
            turns_ms=[ms for run in each for ms in run.turns_ms],
            host_turns_ms=[ms for run in each for ms in run.host_turns_ms],
        )
        for name, each in by_run.items()
    }


def with_median_starts(figures: dict[str, Figures], workload: str, runs: int) -> dict[str, Figures]:
    """A process starts only once, so a median of the times to the first steps takes further processes."""
    starts = {name: [first] for name, first in figures.items()}
    for _ in range(runs - 1):
        for name in figures:
            starts[name].append(_start(Entry(name, workload)))
    return {
        name: figures[name]._replace(
            first_step_s=statistics.median(start.first_step_s for start in starts[name]),
            tenth_step_s=statistics.median(start.tenth_step_s for start in starts[name]),
        )
        for name in figures
    }


def warm_share(workload: str) -> float:
    """The time to the tenth step in a process that finds an earlier one's programs on disk, over that one's time."""
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (_start(Entry("sparkgap", workload), cache) for _ in range(2))
    return warm.tenth_step_s / cold.tenth_step_s


def _start(entry: Entry, cache: str | None = None) -> Figures:
    return take_turns({"only": entry}, steps=12, runs=1, cache=cache)["only"]


if __name__ == "__main__":
    _serve(*sys.argv[1:])
