"""Resident memory over 5,000 replayed steps. Exits with 1 if it grows."""

import sys
from typing import Any

import contenders
import lightning as L
import psutil
from workloads import Workload

STEPS, EVERY = 5000, 500
ALLOWED_GROWTH_MB = 10


class Gauge(L.Callback):
    def __init__(self) -> None:
        self.megabytes: list[float] = []

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        if trainer.global_step % EVERY == 0:
            self.megabytes.append(psutil.Process().memory_info().rss / 2**20)


def main() -> int:
    passed = True
    for workload in ("mlp", "deep"):
        gauge = Gauge()
        contenders.trainer("sparkgap", gauge).fit(Workload(workload, STEPS))
        first, growth = gauge.megabytes[0], gauge.megabytes[-1] - gauge.megabytes[0]
        print(f"{workload}: {first:.0f} MB at step {EVERY}, {growth:+.1f} MB by step {STEPS}", flush=True)
        passed &= growth <= ALLOWED_GROWTH_MB
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
