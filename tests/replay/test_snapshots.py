"""A call that a replayed step puts off gets the values that its arguments had at its own line."""

import logging
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from dataclasses import dataclass

import lightning as L
import pytest
import torch
from harness import Net, marked_line, matches_cpu
from lightning.fabric.loggers import CSVLogger
from torchmetrics import Metric

import sparkgap.fabric

pytestmark = pytest.mark.xla
Named = namedtuple("Named", "count")


class Own(dict):
    pass


@dataclass
class Record:
    count: torch.Tensor


class Plain:
    def __init__(self, count):
        self.count = count


class Counting(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))


class Total(Metric):
    def __init__(self, read):
        super().__init__()
        self.read = read
        self.add_state("total", torch.zeros(()))

    def update(self, held):
        self.total += self.read(held)

    def compute(self):
        return self.total


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("kind", [OrderedDict, Own, UserDict, lambda **items: defaultdict(float, items)])
def test_log_dict(kind, replay):
    class Logging(Counting):
        def training_step(self, batch, batch_idx):
            values = kind(count=self.count)
            self.log_dict(values)
            self.count += 1
            values["late"] = 1.0
            return self.loss(batch)

    run = matches_cpu(Logging, replay, limit_train_batches=3)
    assert [row["count"] for row in run.trainer.logger.rows] == [0, 1, 2]
    assert kind not in (OrderedDict, Own) or run.steps == (3 * replay, 3 * (not replay))


@pytest.mark.parametrize(
    ("make", "read", "is_replayed"),
    [
        (Named, lambda held: held.count, True),
        (Record, lambda held: held.count, True),
        (lambda count: deque([[count]]), lambda held: held[0][0], True),
        (Plain, lambda held: held.count, False),
    ],
)
def test_a_metric(make, read, is_replayed):
    class Measuring(Counting):
        def __init__(self):
            super().__init__()
            self.total = Total(read)

        def training_step(self, batch, batch_idx):
            self.total.update(make(self.count))  # here
            self.count += 1
            return self.loss(batch)

    run = matches_cpu(Measuring, limit_train_batches=3)
    assert run.module.total.total == 0 + 1 + 2
    assert [fallback.location for fallback in run.report.fallbacks] == ([] if is_replayed else [marked_line(Measuring)])


def test_fabric(caplog):
    fabric = L.Fabric(strategy=sparkgap.fabric.SingleDeviceXLAStrategy(replay="require"), loggers=CSVLogger("."))
    count, logger = fabric.setup(Counting()).count, logging.getLogger("counting")

    @sparkgap.fabric.replay
    def step():
        fabric.log_dict(OrderedDict(count=count))
        logger.warning("%(count).0f", Own(count=count))
        count.add_(1)

    try:
        for _ in range(3):
            step()
        assert [record.getMessage() for record in caplog.records if record.name == "counting"] == ["0", "1", "2"]
    finally:
        fabric.strategy.teardown()
    assert [row["count"] for row in fabric.logger.experiment.metrics] == [0, 1, 2]
