"""Resident memory over 5,000 replayed steps. Exits with 1 if it grows."""

import itertools
import sys

import contenders
import psutil
from workloads import Workload

STEPS, EVERY = 5000, 500
ALLOWED_GROWTH_MB = 10


def sample(workload: str) -> list[float]:
    """The resident megabytes at every 500th step."""
    megabytes, steps = [], itertools.count(1)

    def tick(_: object) -> None:
        if next(steps) % EVERY == 0:
            megabytes.append(psutil.Process().memory_info().rss / 2**20)

    contenders.with_sparkgap(Workload(workload, STEPS), tick)
    return megabytes


def main() -> int:
    passed = True
    for workload in ("mlp", "deep"):
        megabytes = sample(workload)
        first, growth = megabytes[0], megabytes[-1] - megabytes[0]
        print(f"{workload}: {first:.0f} MB at step {EVERY}, {growth:+.1f} MB by step {STEPS}", flush=True)
        passed &= growth <= ALLOWED_GROWTH_MB
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
