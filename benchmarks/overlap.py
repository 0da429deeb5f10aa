"""How much of a slow loader's time passes while the device works. Exits with 1 if it is too little."""

import statistics
import sys
import time
from typing import Any

import contenders
import lightning as L
from timing import WARM_UP, Target
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy
from workloads import Workload

from sparkgap import SingleDeviceXLAStrategy

STEPS, RUNS = 40, 3
LOADING_SECONDS = 0.02
CASES = ("training", "metric", "accumulation", "evaluation")


class SlowlyFed(Workload):
    """The loss is logged, and not read."""

    def __init__(self, case: str, seconds: float) -> None:
        super().__init__("gpt", STEPS)
        self.seconds, self.times = seconds, []
        self.accuracy = MulticlassAccuracy(256, average="micro") if case == "metric" else None
        if case == "evaluation":  # A forward pass alone would be shorter than the loading.
            self.batches = [tuple(tensor.repeat(3, 1) for tensor in self.batches[0])] * STEPS

    def load(self, batch: Any) -> Any:
        self.times.append(time.perf_counter())
        time.sleep(self.seconds)
        return batch

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.batches, batch_size=None, collate_fn=self.load)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        logits, labels = self.model(batch[0]).flatten(0, 1), batch[1].flatten()
        if self.accuracy is not None:
            self.accuracy(logits.argmax(-1), labels)
            self.log("accuracy", self.accuracy)
        self.log("loss", loss := F.cross_entropy(logits, labels))
        return loss

    validation_step = training_step


def step_ms(case: str, loading: float) -> float:
    """A mean, since steps differ under accumulation."""
    workload, strategy = SlowlyFed(case, loading), SingleDeviceXLAStrategy(replay="require")
    if case == "evaluation":
        L.Trainer(strategy=strategy, **contenders.QUIET).validate(workload, workload.train_dataloader(), verbose=False)
    else:
        count = 2 if case == "accumulation" else 1
        contenders.fit(workload, id, strategy=strategy, limit_val_batches=0, accumulate_grad_batches=count)
    return 1000 * (workload.times[-2] - workload.times[WARM_UP]) / (STEPS - 2 - WARM_UP)


def main() -> int:
    print(f"| Case | ms per step | If a batch takes {1000 * LOADING_SECONDS:g} ms to load |\n|---|--:|--:|")
    targets = []
    for case in CASES:
        rounds = [(step_ms(case, 0.0), step_ms(case, LOADING_SECONDS)) for _ in range(RUNS)]
        quick, slow = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {case} | {quick:.1f} | {slow:.1f} |", flush=True)
        targets.append(Target(f"{case}: step time with the slow loader, over that without", slow / quick, most=1.1))
    print("", *targets, sep="\n")
    return 0 if all(target.is_met for target in targets) else 1


if __name__ == "__main__":
    sys.exit(main())
