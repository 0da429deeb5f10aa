"""A read such as `loss.item()` is put off where the step only hands the value on. Any other use is a break."""

import contextlib
import dataclasses
import logging
import math

import lightning as L
import numpy as np
import pytest
import torch
from harness import Counts, Net, assert_same, fit, loader, marked_line, matches_cpu
from replay.test_replay_function import Loop, on_xla  # noqa: F401
from torch.nn import functional as F
from torchmetrics import MeanMetric, MetricCollection

from sparkgap.fabric import replay

pytestmark = pytest.mark.xla
LOGGER = logging.getLogger(__name__)


class Meter:
    def __init__(self):
        self.sum = self.count = 0

    def update(self, value, rows):
        self.sum += value * rows
        self.count += rows
        self.mean = self.sum / self.count


@dataclasses.dataclass
class Totals:
    loss: float = 0.0


class Reading(Net):
    def __init__(self):
        super().__init__()
        self.total, self.meter, self.totals, self.table = 0.0, Meter(), Totals(), {"loss": 0.0}
        self.row = [0.0]

    def train_dataloader(self):
        return loader(8)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        return {"loss": loss, "extra": self.use(loss, self.net(batch[0]).argmax(1) == batch[1], batch[1])}

    def on_train_batch_end(self, output, *_):
        self.seen.append([output["extra"], self.total, dict(vars(self.meter)), self.totals.loss, dict(self.table)])
        self.seen.append(self.row[0])


def described(value):
    """With each leaf's type, and for a tensor its device."""
    if isinstance(value, list | tuple | dict):
        return [described(each) for each in (value.values() if isinstance(value, dict) else value)]
    return type(value), getattr(value, "is_cpu", None), value.tolist() if isinstance(value, np.ndarray) else value


def logged(self, loss, hits, labels):
    self.log("plain", loss.item())
    self.log("share", 100 * hits.sum().item() / len(hits), on_epoch=True)
    self.log_dict({"perplexity": math.exp(float(loss)), "far": loss.detach().cpu().item(), "copy": loss.detach().cpu()})
    with torch.no_grad():
        self.log("mixed", max(1, labels.sum().item()) ** 0.5 - abs(-loss.cpu().item()))


def handed_on(self, loss, hits, labels):
    labels = labels.clone()
    self.seen.append(
        [loss.item(), labels.tolist(), (labels + 1).cpu(), hits.cpu().numpy(), labels[0].tolist(), int(loss)]
    )
    self.seen.extend(labels.cpu().numpy().tolist())
    labels.zero_()
    LOGGER.debug("%.3f", loss.item())
    numbers = [each for each in (loss.item(), labels.sum().item(), loss) if isinstance(each, (float, int))]
    self.seen.append(f"{[hits.sum().item()]}")
    return {"rounded": round(loss.item(), 2), "sum": sum(numbers), "is": numbers[0] is None}


def summed(self, loss, hits, labels):
    self.total += loss.item()
    self.meter.update(hits.float().mean().item(), len(hits))
    self.totals.loss = loss.item()
    self.totals.loss = self.totals.loss * 2
    self.table["loss"] += loss.item()
    return self.total


@pytest.mark.parametrize("use", [logged, handed_on, summed])
def test_replayed_whole_with_the_cpus_values_and_types(use):
    model = type("Model", (Reading,), {"use": use})
    run, expected = fit(model, "require"), fit(model, "cpu")
    assert_same(described(run.module.seen), described(expected.module.seen), 2e-5)
    assert_same(run.trainer.logger.rows, expected.trainer.logger.rows, 2e-5)
    assert run.steps == (8, 0)


COUNT, TOTAL = 0, 0.0


def test_a_script_keeps_counts_and_sums_in_its_variables(on_xla, monkeypatch):  # noqa: F811
    def run(fabric):
        monkeypatch.setitem(globals(), "COUNT", 0)
        monkeypatch.setitem(globals(), "TOTAL", 0.0)
        loop, last = Loop(fabric), 0.0

        @replay
        def step(batch):
            global COUNT, TOTAL
            nonlocal last
            last = loop.zero_first(batch, 0).item()
            TOTAL += last
            COUNT += 1

        for batch in fabric.setup_dataloaders(loader(8)):
            step(batch)
        return [COUNT, TOTAL, last], step.report().replayed_steps

    (expected, _), (found, whole) = run(L.Fabric(accelerator="cpu")), run(on_xla())
    assert_same([found, whole], [expected, 8], 1e-4)


def test_logged_reads_share_one_program_and_one_download():
    counts = Counts()
    fit(type("Model", (Reading,), {"use": logged}), "require", callbacks=lambda: [counts])
    assert counts.per_step("executions")[-3:] == counts.per_step("downloads")[-3:] == [1] * 3


def caught(self, loss, hits, labels):
    try:
        return math.exp(loss.item() * 1000)
    except OverflowError:
        return -1.0


def suppressed(self, loss, hits, labels):
    with contextlib.suppress(ZeroDivisionError):
        return 1 / (labels * 0).sum().item()


def in_a_row(self, loss, hits, labels):
    self.row[0] += loss.item()


BREAKS = {
    **{each.__name__: each for each in (caught, suppressed, in_a_row)},
    "branch": lambda self, loss, hits, labels: 1 if (labels * 0).sum().item() else 2,
    "not": lambda self, loss, hits, labels: not (labels * 0).sum().item(),
    "equal": lambda self, loss, hits, labels: (labels * 0).sum().item() == 0,
    "equal within": lambda self, loss, hits, labels: [(labels * 0).sum().item()] == [0],
    "among": lambda self, loss, hits, labels: labels[0].item() in (0, 1, 2, 3),
    "among keys": lambda self, loss, hits, labels: labels[0].item() in {0: 0, 1: 0, 2: 0, 3: 0},
    "key": lambda self, loss, hits, labels: len({(labels * 0)[0].item(): 0, (labels * 0)[1].item(): 1}),
    "counted": lambda self, loss, hits, labels: [0, 0].count((labels * 0).sum().item()),
    "any": lambda self, loss, hits, labels: any([(labels * 0).sum().item()]),
    "truth": lambda self, loss, hits, labels: (labels >= 0).all().item() is True,
    "text of a list": lambda self, loss, hits, labels: f"{labels.tolist()}",
    "tensor": lambda self, loss, hits, labels: loss.detach() * (loss.item() + 1),
    "is a tensor": lambda self, loss, hits, labels: torch.is_tensor(labels.cpu()),
    "attribute": lambda self, loss, hits, labels: hasattr(loss.item(), "is_integer"),
    "gradient": lambda self, loss, hits, labels: self.seen.append(loss.cpu().requires_grad),
    "weight": lambda self, loss, hits, labels: self.log("a", loss, on_epoch=True, batch_size=labels.sum().item()),
    "smaller": lambda self, loss, hits, labels: type(min(loss.item(), 1)).__name__,
}


@pytest.mark.parametrize("name", BREAKS)
def test_any_other_use_is_a_break(name):
    assert matches_cpu(type("Model", (Reading,), {"use": BREAKS[name]}), max_steps=2).steps == (0, 2)


def forgiving(result):
    try:
        return bool(result["mean"] > 0) if result else None
    except Exception:
        return "failed"


def matching(result):
    match result["mean"]:
        case torch.Tensor():
            return True


QUESTIONS = {
    **{each.__name__: each for each in (forgiving, matching)},
    "none": lambda result: dict(mean=2 * result["mean"].detach(), is_none=result is None),  # noqa: C408
    "arithmetic": lambda result: [(1 - result["mean"] + result["mean"].item()) / 2 - 1, f"{result['mean']:.2f}"],
    "with a tensor": lambda result: result["mean"] + torch.ones(()),
    "isinstance": lambda result: isinstance(result, dict),
    "is_tensor": lambda result: torch.is_tensor(result["mean"]),
    "type": lambda result: type(result["mean"]) is torch.Tensor,
    "class": lambda result: result.__class__.__name__,
    "hasattr": lambda result: hasattr(result["mean"], "item"),
    "getattr": lambda result: getattr(result["mean"], "ndim", None),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_question_about_a_metrics_result_is_a_break(name):
    class Asking(Reading):
        def __init__(self):
            super().__init__()
            self.metrics = MetricCollection({"mean": MeanMetric()})

        def use(self, loss, hits, labels):
            return QUESTIONS[name](self.metrics(loss.detach()))

    assert matches_cpu(Asking, max_steps=2).steps == ((2, 0) if name in ("none", "arithmetic") else (0, 2))


def test_the_cause_is_the_read_that_is_used():
    class Branching(Reading):
        def use(self, loss, hits, labels):
            self.log("harmless", loss.item())
            count = hits.sum().item()  # here
            return 1 if count / 2 > 1 else 0

    with pytest.raises(RuntimeError, match=f"{marked_line(Branching)} reads a tensor with .item()"):
        fit(Branching, "require")


def test_a_fabric_step_returns_its_loss_as_a_number(on_xla):  # noqa: F811
    class Returning(Loop):
        def step(self, batch, index):
            self.optimizer.zero_grad()
            loss = self.loss(batch)
            self.seen.append(loss.item() / 2)
            self.fabric.backward(loss)
            before = float(loss)
            self.optimizer.step()
            self.fabric.log("loss", loss.item())
            return before, loss.item()

    expected, loop = Returning(L.Fabric(accelerator="cpu")).run("step", 6), Returning(on_xla())
    assert_same(loop.run("step", 6), expected, 1e-4)
    assert (loop.report.replayed_steps, loop.report.fallbacks) == (6, [])


def test_a_fabric_step_that_reads_and_selects_before_its_update_is_one_program(on_xla):  # noqa: F811
    class Reporting(Loop):
        def step(self, batch, index):
            self.optimizer.zero_grad()
            scores, labels = self.model(batch[0]), batch[1]
            loss = F.cross_entropy(scores[labels > 0], labels[labels > 0])
            self.fabric.backward(loss)
            self.seen.append([loss.item() / 2, scores[labels.argmax()].sum().item()])
            self.optimizer.step()

    expected, loop = Reporting(L.Fabric(accelerator="cpu")).run("step", 4), Reporting(on_xla())
    assert_same(loop.run("step", 4), expected, 1e-4)
    step, batch = replay(loop.step), loop.fabric.to_device(next(iter(loader())))
    step(batch, 0)
    before = Counts.now()["executions"]
    step(batch, 0)
    assert Counts.now()["executions"] - before == 1
