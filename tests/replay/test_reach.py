"""Training code as people write it. Each case gives the CPU's result, and replays all of a 120-batch run."""

import logging
import math
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
import torchmetrics
from harness import Counts, Evaluated, Net, assert_same, fit, loader, marked_line, matches_cpu, trainer
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torchmetrics import classification

pytestmark = pytest.mark.xla

CASES = []
LOGGER = logging.getLogger(__name__)


def case(cls):
    CASES.append(cls)
    return cls


class Long(Net):
    flags = {}

    def train_dataloader(self):
        return loader(60)

    def configure_optimizers(self):
        return optim.AdamW(self.parameters(), lr=0.003, eps=1e-3)


@case
class Accumulated(Long):
    flags = {"accumulate_grad_batches": 7, "gradient_clip_val": 0.2}


@case
class ClippedByNorm(Long):
    flags = {"gradient_clip_val": 0.5}


@case
class ClippedByValue(Long):
    flags = {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"}


@case
class Mixed(Long):
    flags = {"precision": "bf16-mixed", "tolerance": 1e-2}


@case
class Checkpointed(Long):
    reentrant = False

    def loss(self, batch):
        return F.cross_entropy(checkpoint(self.net[1:], self.net[0](batch[0]), use_reentrant=self.reentrant), batch[1])


@case
class CheckpointedReentrantMixed(Checkpointed):
    reentrant, flags = True, Mixed.flags


@case
class CheckpointedNorm(Checkpointed):
    def build(self):
        return nn.Sequential(nn.Linear(16, 32, bias=False), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 4))


@case
class MaskedAssignment(Long):
    def loss(self, batch):
        hidden = self.net[0](batch[0])
        hidden[hidden > 0.5] = 0.25
        hidden[batch[1] == 0] = 0
        return F.cross_entropy(self.net[2](hidden), batch[1])


@case
class Metrics(Long):
    def __init__(self):
        super().__init__()
        self.accuracy = classification.MulticlassAccuracy(4)
        self.auroc = classification.MulticlassAUROC(4)
        self.mean = torchmetrics.MeanMetric()
        self.several = torchmetrics.MetricCollection(
            [classification.MulticlassPrecision(4), classification.MulticlassRecall(4)], prefix="train/"
        )

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        accuracy = self.accuracy(logits, batch[1])
        self.auroc.update(logits.detach(), batch[1])
        self.mean(loss)
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True, prog_bar=True)
        self.log("percent", accuracy * 100)
        self.log("auroc", self.auroc, on_step=False, on_epoch=True)
        self.log_dict(self.several(logits, batch[1]))
        return {"loss": loss, "accuracy": accuracy}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert outputs["accuracy"].device == self.device
        if batch_idx % 20 == 0:
            self.seen += [outputs["accuracy"], self.mean(batch[0]), self.several.compute()]

    def on_train_epoch_end(self):
        self.seen.append(torch.stack([self.mean.compute(), self.net[0].bias.detach()[0]]))
        self.mean.reset()


@case
class OwnMetric(Long):
    class Spread(torchmetrics.Metric):
        def __init__(self):
            super().__init__()
            self.add_state("total", torch.tensor(0.0))

        def update(self, values):
            self.total += values.std()

        def compute(self):
            return self.total

    def __init__(self):
        super().__init__()
        self.spread = self.Spread()

    def training_step(self, batch, batch_idx):
        self.spread.update(batch[0])
        self.log("spread", self.spread, on_step=False, on_epoch=True)
        return self.loss(batch)


@case
class LogDict(Long):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log_dict({"loss": loss, "half": loss / 2, "index": batch_idx * 1.0}, on_epoch=True, prog_bar=True)
        self.log(name="named", value=loss, on_step=False, on_epoch=True, reduce_fx="sum")
        LOGGER.debug("batch %d has the loss %s", batch_idx, loss)
        return loss


@case
class Lists(Long):
    def __init__(self):
        super().__init__()
        self.outputs = {"train": [], "rows": []}

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.outputs["train"].append({"loss": loss, "index": batch_idx, "labels": batch[1]})
        self.outputs["rows"].extend([loss.detach(), loss.detach() * 2])
        return loss

    def on_train_epoch_end(self):
        self.seen.append(dict(self.outputs))
        self.outputs = {"train": [], "rows": []}


Pair = namedtuple("Pair", "x y")


@dataclass
class Labels:
    y: torch.Tensor


@case
class Strings(Long):
    def train_dataloader(self):
        rows = [{"pair": Pair(x, y), "name": f"row {i}"} for i, (x, y) in enumerate(loader(60).dataset)]
        return DataLoader(rows, batch_size=8)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch["pair"])
        self.log("loss", loss, batch_size=len(batch["name"]), on_epoch=True)
        self.seen.append(batch["name"])
        return {"loss": loss, "names": batch["name"]}


@case
class DataclassBatch(Long):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return {"x": batch[0], "labels": Labels(batch[1]), "path": f"file{self.global_step}.png"}

    def training_step(self, batch, batch_idx):
        return self.loss((batch["x"], batch["labels"].y))


@case
class Annealed(Long):
    temperature = 2.0

    def training_step(self, batch, batch_idx):
        self.temperature *= 0.99
        weight = 0.5 * (1 + math.cos(math.pi * self.global_step / 120))
        logits = self.net(batch[0]) / self.temperature
        self.log("weight", weight)
        return (1 - weight) * F.cross_entropy(logits, batch[1]) + weight * logits.square().mean()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 120), "interval": "step"}]


@pytest.mark.parametrize("model", CASES)
def test_replayed_with_the_cpus_result(model):
    run = matches_cpu(model, **{"tolerance": 1e-4, "max_epochs": 2, **model.flags})
    assert run.warnings == []
    assert (run.steps, run.report.fallbacks) == ((120, 0), [])
    assert run.report.compiles <= 12


class Lion(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.001})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        for parameter in self.param_groups[0]["params"]:
            mean = self.state[parameter].setdefault("mean", torch.zeros_like(parameter))
            parameter.sub_(mean.lerp(parameter.grad, 0.1).tanh(), alpha=self.param_groups[0]["lr"])
            mean.lerp_(parameter.grad, 0.01)


OTHERS = [type(f"Own{name}", (getattr(optim, name),), {}) for name in ("Adafactor", "Muon")]


@pytest.mark.parametrize("optimizer_class", [*OTHERS, Lion])
def test_other_optimizers_get_replayed_gradients(optimizer_class):
    class Other(Net):
        def configure_optimizers(self):
            optimizer = optimizer_class([self.net[0].weight, self.net[2].weight])
            return [optimizer], [{"scheduler": optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]

    counts = Counts()
    run = fit(Other, callbacks=lambda: [counts])
    # Muon orthogonalises in bfloat16.
    assert_same(run.observed(), fit(Other, "cpu").observed(), 1e-3 if issubclass(optimizer_class, optim.Muon) else 1e-4)
    assert run.steps == (12, 0) and sum(counts.per_step("compiles")[7:]) == 0
    assert (run.report.notes, run.report.fallbacks) == ([], [])


def test_metrics_cost_no_transfer_of_their_own(engine):
    class Quiet(Metrics):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx)["loss"]

        def on_train_batch_end(self, *_):
            pass

    counts = Counts()
    fit(Quiet, callbacks=lambda: [counts], limit_train_batches=6)
    for name in ("uploads", "executions", "downloads") if engine.is_xla else ("executions",):  # Others copy one by one.
        assert counts.per_step(name)[1:] == [1] * 4, name


class ReadsItsList(Net):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.seen.append(loss.detach())  # here
        return loss / len(self.seen)


class WithMetric(Net):
    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanSquaredError()


class MetricAsLoss(WithMetric):
    def training_step(self, batch, batch_idx):  # here
        return self.error(self.net(batch[0]), batch[0][:, :4].clone())


class MetricInLoss(WithMetric):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) + self.error(self.net(batch[0]), batch[0][:, :4].clone())  # here


class StoresMetricResult(WithMetric):
    def training_step(self, batch, batch_idx):  # here
        self.last = [self.error(batch[0], batch[0] * 2)]
        return self.loss(batch)

    def on_train_batch_end(self, *_):
        self.seen += self.last


class ReadsMetricState(WithMetric):
    def training_step(self, batch, batch_idx):
        self.error.update(batch[0], batch[0] * 2)
        return self.loss(batch) * 1000 / self.error.total  # here


class ReentrantFromTheStart(Net):
    def training_step(self, batch, batch_idx):
        hidden = checkpoint(self.net[0], batch[0], use_reentrant=True)  # here
        return F.cross_entropy(self.net[2](hidden), batch[1])


@pytest.mark.parametrize(
    "model", [ReadsItsList, MetricAsLoss, MetricInLoss, StoresMetricResult, ReadsMetricState, ReentrantFromTheStart]
)
def test_a_step_that_could_notice_a_postponed_call_runs_in_pieces(model):
    run = matches_cpu(model)
    assert run.steps == (0, 12) and {fallback.location for fallback in run.report.fallbacks} == {marked_line(model)}


@pytest.mark.parametrize("replay", [True, False])
def test_a_recomputed_region_draws_its_dropout_again(replay):
    class Dropping(Net):
        wrap = staticmethod(lambda region, x: region(x))

        def build(self):
            return nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.5), nn.Tanh()) for _ in range(3))

        def loss(self, batch):
            x = self.wrap(self.net[2], self.wrap(self.net[1], self.net[0](batch[0])))
            return F.cross_entropy(x, batch[1])

    class Recomputing(Dropping):
        wrap = staticmethod(lambda region, x: checkpoint(region, x, use_reentrant=False))

    run = fit(Recomputing, replay)
    assert_same(run.observed(), fit(Dropping, replay).observed(), 1e-5)
    assert run.report.replayed_steps == 12 * replay


def test_a_checkpointed_region_is_computed_twice(engine, monkeypatch):
    programs = []
    engine.before_compiles(monkeypatch, programs.append)
    fit(Checkpointed, limit_train_batches=1)
    fences = programs[0].count(") opt-barrier(")  # Only a fence holds a tuple, of activations and gradients.
    assert (programs[0].count(" tanh("), fences) == (2, int(engine.is_xla))


def test_evaluation_steps_are_replayed():
    class Evaluating(Evaluated):
        def __init__(self):
            super().__init__()
            self.accuracy = classification.MulticlassAccuracy(4)

        def validation_step(self, batch, batch_idx, dataloader_idx):
            logits = self.net(batch[0])
            self.log("val_loss", F.cross_entropy(logits, batch[1]))
            self.log("accuracy", self.accuracy(logits, batch[1]))
            self.seen.append(logits.argmax(1))

        def val_dataloader(self):
            return [loader(60), loader(59, extra_rows=3)]

    def journey(mode):
        torch.manual_seed(0)
        module, runner = Evaluating(), trainer(mode)
        results = [runner.validate(module), runner.test(module, loader(120)), runner.predict(module, loader(120))]
        return runner, (results, module.seen)

    before = Counts.now()["executions"]
    runner, actual = journey("require")
    assert Counts.now()["executions"] - before < 380  # One for each batch, and a few to start each loop.
    assert_same(actual, journey("cpu")[1], 2e-5)
    report = runner.strategy.report()
    assert (report.replayed_evaluation_steps, report.traced_evaluation_steps, report.replayed_steps) == (360, 0, 0)
