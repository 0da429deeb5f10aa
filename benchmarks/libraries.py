"""The time per step of the set-ups in tests/libraries on the JAX engine, against accelerator="cpu".

Name set-ups to time only those. Each has a process of its own, in which the two sides take turns.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from timing import ROOT, Target, median_step

os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="none")
sys.path.insert(0, str(ROOT / "tests" / "libraries"))

SIDES = ("cpu", "jax")


def step_ms(name: str, side: str) -> float:
    from setups import SETUPS

    setup, times = SETUPS[name], []

    class Clock(setup.lightning.Callback):
        def on_train_batch_end(self, trainer: Any, module: Any, *_: Any, **__: Any) -> None:
            # Reading a weight that the step has updated makes queued work count.
            if not times:
                self.weight = min((p for p in module.parameters() if p.requires_grad), key=lambda p: p.numel())
            self.weight.detach().cpu()
            times.append(time.perf_counter())

    setup(callbacks=[Clock()], **({"accelerator": "cpu"} if side == "cpu" else {"strategy": setup.strategy()}))
    return 1000 * median_step(times)


def in_new_process(name: str, runs: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, str(Path(__file__).resolve()), name, "--runs", str(runs), "--child"]
        child = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if child.returncode:
        sys.exit(f"{name} failed:\n{child.stderr}")
    return list(map(float, child.stdout.split()[-len(SIDES) :]))


def main() -> int:
    from setups import SETUPS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"from {', '.join(SETUPS)}")
    parser.add_argument("--runs", type=int, default=5, help="of each side, of which the median counts")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in SETUPS]:
        parser.error(f"{unknown[0]!r} is no set-up. Choose from {', '.join(SETUPS)}.")
    if arguments.runs < 1:
        parser.error(f"--runs {arguments.runs} is too few. Pass 1 or more.")
    if arguments.child:
        runs = [[step_ms(arguments.names[0], side) for side in SIDES] for _ in range(arguments.runs)]
        print("\n", *map(statistics.median, zip(*runs, strict=True)))
        return 0
    print(f"{'set-up':<22}{'cpu, ms':>10}{'jax, ms':>10}{'jax / cpu':>11}")
    ratios = []
    for name in arguments.names or SETUPS:
        cpu, jax = in_new_process(name, arguments.runs)
        ratios.append(jax / cpu)
        print(f"{name:<22}{cpu:>10.2f}{jax:>10.2f}{ratios[-1]:>11.2f}", flush=True)
    checked = [
        Target("the largest ratio", max(ratios), most=2.0),
        Target("geometric mean of the ratios", statistics.geometric_mean(ratios), most=1.25),
    ]
    print("", *checked, sep="\n")
    return 0 if all(target.is_met for target in checked) else 1


if __name__ == "__main__":
    sys.exit(main())
