"""How much of a slow loader's time passes while the device works. Exits with 1 if it is too little."""

import statistics
import sys
import time
from typing import Any

import contenders
from timing import median_step
from torch.utils.data import DataLoader
from workloads import Workload

STEPS, RUNS = 60, 5
LOADING_SECONDS = 0.02
LEAST_HIDDEN = 0.75


class SlowlyFed(Workload):
    def __init__(self, seconds: float) -> None:
        super().__init__("gpt", STEPS)
        self.seconds = seconds

    def load(self, batch: Any) -> Any:
        time.sleep(self.seconds)
        return batch

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.batches, batch_size=None, collate_fn=self.load)


def step_seconds(loading: float) -> float:
    """The loss is logged, and not read."""
    times: list[float] = []
    contenders.with_sparkgap(SlowlyFed(loading), lambda _: times.append(time.perf_counter()))
    return median_step(times)


def main() -> int:
    rounds = [(step_seconds(0.0), step_seconds(LOADING_SECONDS)) for _ in range(RUNS)]
    quick, slow = map(statistics.median, zip(*rounds, strict=True))
    print(f"{1000 * quick:.1f} ms per step, and {1000 * slow:.1f} if a batch takes {1000 * LOADING_SECONDS:g} to load")
    return 0 if slow - quick <= (1 - LEAST_HIDDEN) * LOADING_SECONDS else 1


if __name__ == "__main__":
    sys.exit(main())
