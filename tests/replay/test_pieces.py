"""Steps that cannot be replayed whole. Each gives the CPU's result, in compiled pieces."""

import copy
import gc
import math
import random
import weakref

import lightning as L
import numpy as np
import pytest
import torch
from harness import Counts, Evaluated, Net, Operators, assert_same, fit, loader, matches_cpu
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint
from torchmetrics import MeanMetric, MeanSquaredError, MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score

import sparkgap.fabric
from sparkgap.replay.pieces.runner import Pieces

pytestmark = pytest.mark.xla

KINDS = []


def kind(case):
    KINDS.append(case)
    return case


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


@kind
class Adversaries(Manual):
    """One graph holds both networks, and the critic changes between their backward passes."""

    def build(self):
        maker = nn.Sequential(nn.Linear(4, 32, bias=False), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 16))
        return nn.ModuleList([maker, nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1, bias=False))])

    def penalty(self, real, fake):
        return 0

    def training_step(self, batch, batch_idx):
        (maker, critic), (of_maker, of_critic) = self.net, self.optimizers()
        fake = maker(torch.randn(8, 4).to(self.device))
        loss = critic(fake.detach()).mean() - critic(batch[0]).mean() + self.penalty(batch[0], fake.detach())
        of_critic.zero_grad()
        self.manual_backward(loss)
        of_critic.step()
        self.toggle_optimizer(of_maker)
        fooled = -critic(fake).mean()
        of_maker.zero_grad()
        self.manual_backward(fooled)
        of_maker.step()
        self.untoggle_optimizer(of_maker)
        self.log_dict({"critic": loss, "maker": fooled})

    def configure_optimizers(self):
        return [torch.optim.Adam(each.parameters(), lr=0.01, eps=1e-3) for each in self.net]


@kind
class DoubleBackward(Adversaries):
    def penalty(self, real, fake):
        mixed = (0.3 * real + 0.7 * fake).requires_grad_()
        (slope,) = torch.autograd.grad(self.net[1](mixed).sum(), mixed, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()


@kind
class BackwardInALoop(Manual):
    def training_step(self, batch, batch_idx):
        for half in batch[0].chunk(2):
            self.optimizers().zero_grad()
            self.manual_backward(self.net(half).square().mean())
            self.optimizers().step()


@kind
class WithClosure(Manual):
    def training_step(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            loss = self.loss(batch)
            self.manual_backward(loss)
            return loss

        self.optimizers().step(closure=closure)


@kind
class GradientOfAnIntermediate(Net):
    """`hidden` is both a result of the graph and an operand within it."""

    def training_step(self, batch, batch_idx):
        hidden = self.net[:2](batch[0])
        loss = F.cross_entropy(self.net[2](hidden), batch[1])
        (slope,) = torch.autograd.grad(loss + hidden.square().mean(), hidden, retain_graph=True)
        self.seen.append(slope)
        return loss


@kind
class SkipsByValue(Net):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if math.isnan(loss.item()) or batch[0].mean() > 0.05:
            return None
        self.log("loss", loss, on_epoch=True)
        return loss


@kind
class Draws(Net):
    def training_step(self, batch, batch_idx):
        share = np.random.beta(2, 2)
        mixed = share * batch[0] + (1 - share) * batch[0].flip(0)
        return self.loss((mixed, batch[1])) * random.uniform(0.5, 1) * random.randint(1, 2)

    def on_train_end(self):
        self.seen += [random.random(), np.random.rand()]


@kind
class HookBeforeBackward(Net):
    def on_before_backward(self, loss):
        self.seen.append(loss.detach())


@kind
class OwnIterator(Net):
    def training_step(self, dataloader_iter):
        batch = next(dataloader_iter)[0]
        return self.loss([each.to(self.device) for each in batch])


class Rows:
    def __init__(self, x, y):
        self.x, self.y, self.names = x, y, np.arange(len(x)) + int(y[0])

    def to(self, device, **_):
        self.x, self.y = self.x.to(device), self.y.to(device)
        return self


@kind
class ObjectInBatch(Net):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return Rows(*batch)

    def training_step(self, batch, batch_idx):
        return self.loss((batch.x, batch.y)) * int(np.random.choice(batch.names))


@kind
class ViewsAcrossBreaks(Net):
    def training_step(self, batch, batch_idx):
        hidden = self.net[0](batch[0]) * 1
        left, other = hidden[:, :16], hidden.t()
        self.seen.append(math.atan(hidden.sum().item()))
        left.mul_(2)
        hidden += 1
        self.seen.append(math.atan(other.sum().item()))
        return F.cross_entropy(self.net[2](other.t().relu_()), batch[1])


@kind
class Queue(Net):
    def __init__(self):
        super().__init__()
        self.follower = copy.deepcopy(self.net).requires_grad_(False)
        self.register_buffer("queue", torch.zeros(4, 160))
        self.register_buffer("losses", torch.zeros(160))
        self.register_buffer("pointer", torch.zeros(1, dtype=torch.long))

    def training_step(self, batch, batch_idx):
        for slow, fast in zip(self.follower.parameters(), self.net.parameters(), strict=True):
            slow.data = slow.data * 0.9 + fast.data * 0.1
        loss = self.loss(batch) + (self.net(batch[0]) @ self.queue.clone()).square().mean()
        start = int(self.pointer)
        loss = loss + self.queue[:, start - 8 if start else 0 : start or 8].sum() * self.losses[start - 8]
        self.queue[:, start : start + 8] = self.follower(batch[0]).t()
        self.losses[start] = loss.detach() / 10
        self.losses[start + 1] = start / 100
        self.pointer[0] = start + 8
        return loss


@kind
class MasksInALoop(Net):
    def loss(self, batch):
        x = batch[0]
        for layer in self.net:
            x = layer(x)
            x = x - x[x[:, 0].argsort() < 5].cumsum(0).mean()
        return F.cross_entropy(x, batch[1])


@kind
class PackedWithState(Net):
    def build(self):
        return nn.GRU(4, 4, batch_first=True)

    def loss(self, batch):
        packed = pack_padded_sequence(batch[0].view(8, 4, 4), [4, 4, 3, 3, 2, 2, 1, 1], batch_first=True)
        states, _ = self.net(packed, torch.ones(1, 8, 4, device=self.device))
        return F.cross_entropy(pad_packed_sequence(states)[0].sum(0), batch[1])


class CutMix(Net):
    def loss(self, batch):
        x = self.net[0](batch[0]).view(8, 4, 8) * 1
        row, column, reach = np.random.randint(4), np.random.randint(8), np.random.randint(4)
        top, bottom = np.clip(row - reach, 0, 4), np.clip(row + reach, 0, 4)
        left, right = np.clip(column - reach, 0, 8), np.clip(column + reach, 0, 8)
        x[:, top:bottom, left:right] = x.flip(0)[:, top:bottom, left:right]
        x[..., top:right] = 0.5
        return F.cross_entropy(self.net[2](x.flatten(1)), batch[1])


@kind
class Measures(Manual):
    def __init__(self):
        super().__init__()
        scores = {name: kind(4) for name, kind in (("right", MulticlassAccuracy), ("f1", MulticlassF1Score))}
        self.scores, self.error, self.mean = MetricCollection(scores), MeanSquaredError(), MeanMetric()

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        loss = F.cross_entropy(logits, batch[1]) + self.error(logits, batch[0][:, :4].contiguous())
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()
        self.log_dict(self.scores(logits, batch[1]))
        self.mean.update(loss.detach())
        self.log("mean", self.mean, on_step=False, on_epoch=True)


@kind
class RecomputedAndMixed(Net):
    flags = {"precision": "bf16-mixed", "tolerance": 1e-2}

    def loss(self, batch):
        hidden = self.net[0](batch[0])
        scale = 2 if hidden.max() > 0 else 1
        return F.cross_entropy(checkpoint(self.net[1:], hidden, use_reentrant=False), batch[1]) * scale


@pytest.mark.parametrize("case", KINDS)
def test_in_pieces_with_the_cpus_result(case):
    counts = Counts()
    run = matches_cpu(case, callbacks=lambda: [counts], **{"tolerance": 1e-4, **getattr(case, "flags", {})})
    report = run.report
    assert (report.pieced_steps, report.replayed_steps, report.traced_steps, run.warnings) == (12, 0, 0, [])
    assert case is MasksInALoop or not report.cpu_operators
    assert sum(counts.per_step("compiles")[-5:]) == 0


@pytest.mark.engine("jax")  # Dynamo 2.9 takes no NumPy integer in a slice.
def test_a_box_that_numpy_draws_is_an_input():
    test_in_pieces_with_the_cpus_result(CutMix)


class Broken(Net):
    def loss(self, batch):
        hidden = self.net[:2](batch[0])
        if hidden.abs().max() > 1:  # here
            raise AssertionError
        return F.cross_entropy(self.net[2](hidden), batch[1])


def test_no_operator_of_a_piece_is_traced_again():
    class Deeper(Broken):
        def build(self):
            return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Sequential(nn.Softplus(), nn.Linear(32, 4)))

    def operators(replay):
        seen = Operators(from_batch=10)  # By then no more attempts are made to replay the step whole.
        fit(Deeper, replay, callbacks=lambda: [seen])
        return seen.names

    of_the_step = {"tanh", "tanh_backward", "softplus", "softplus_backward", "linear", "sqrt"}
    assert operators(False) >= of_the_step and not operators(True) & of_the_step


@pytest.mark.parametrize(
    "use",
    [
        lambda rows: rows[:, 0].squeeze().dim() + rows.sum(),
        lambda rows: rows.squeeze(0).dim() + rows.sum(),
        lambda rows: (rows + torch.ones(2, 4, device=rows.device)).sum() * len(rows),
        lambda rows: rows.max() if rows.numel() else rows.sum(),
        lambda rows: sum(row.square().sum() for row in rows) + rows.sum(),
        lambda rows: rows[1:].sum() / (len(rows) + 1) + rows.reshape(-1).shape[0],
    ],
)
def test_nothing_is_assumed_of_a_shape_that_depends_on_data(use):
    class Masked(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.mask = (torch.arange(8) < (2, 2, 1, 2, 1)[batch_idx]).to(self.device)

        def loss(self, batch):
            return use(self.net(batch[0])[self.mask])

    assert matches_cpu(Masked, limit_train_batches=5).report.pieced_steps == 5


def test_a_module_that_each_step_makes_anew_is_not_read_for_ever(monkeypatch):
    class Scaled(nn.Module):
        def forward(self, x):
            for _ in range(2):
                x = x * (1 if x.sum() > 0 else 2)
            return x

    class Making(Manual):
        def training_step(self, batch, batch_idx):
            self.scaled(batch[0])

        def on_train_batch_start(self, batch, batch_idx):
            self.seen.append(len(reads))
            self.scaled = Scaled()
            kept.append(self.scaled)

    reads, kept, stock = [], [], Pieces.compiling
    monkeypatch.setattr(Pieces, "compiling", lambda self: reads.append(None) or stock(self))
    before = fit(Making).module.seen
    assert before[5] < before[6] and before[-2] == before[-1]


def test_evaluation_runs_in_pieces():
    class Both(Broken, Evaluated):
        pass

    report = matches_cpu(Both, num_sanity_val_steps=0).report
    assert (report.pieced_steps, report.pieced_evaluation_steps, report.traced_evaluation_steps) == (12, 3, 0)


@pytest.mark.parametrize("order", [1, 2])
def test_a_backward_pass_sees_the_dropout_of_its_forward_pass(order):
    class Dropping(Manual):
        def training_step(self, batch, batch_idx):
            x = batch[0].requires_grad_()
            dropped = F.dropout(x, 0.5)
            (slope,) = torch.autograd.grad(dropped.sum(), x, create_graph=order == 2)
            self.seen.append((dropped != 0, slope != 0))

    run = fit(Dropping, limit_train_batches=3)
    masks = [(forward.tolist(), backward.tolist()) for forward, backward in run.module.seen]
    assert all(forward == backward for forward, backward in masks) and masks[1][0] != masks[2][0]
    assert run.report.pieced_steps == 3


@pytest.mark.parametrize("replay", ["cpu", True])
def test_a_backward_pass_after_the_update_of_its_weights_fails(replay):
    class Stale(Manual):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.manual_backward(loss, retain_graph=True)
            self.optimizers().step()
            self.manual_backward(loss)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        fit(Stale, replay)


def test_a_piece_holds_no_tensor_after_its_step():
    class Watched(Broken):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.seen.append(weakref.ref(batch[0]))
            return batch

        def on_train_epoch_end(self):
            gc.collect()
            self.alive = sum(reference() is not None for reference in self.seen[:-1])

    assert fit(Watched).module.alive == 0


def test_a_fabric_loop_needs_no_decorator():
    def train(fabric):
        torch.manual_seed(0)
        net = Broken().net
        model, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters(), lr=0.01))
        for x, y in fabric.setup_dataloaders(loader()):
            optimizer.zero_grad()
            fabric.backward(F.cross_entropy(model(x), y))
            optimizer.step()
        return copy.deepcopy(net).cpu().state_dict()

    strategy = sparkgap.fabric.SingleDeviceXLAStrategy()
    try:
        actual, report = train(L.Fabric(strategy=strategy)), strategy.report()
    finally:
        strategy.teardown()
    assert_same(actual, train(L.Fabric(accelerator="cpu")), 2e-5)
    assert (report.pieced_steps, report.traced_steps) == (12, 0)


STATEMENTS = [
    "x = torch.tanh(self.net[1](x))",
    "y = x * y.sigmoid()",
    "x = x + y",
    "x, y = y, x",
    "x = x * 1; x[:, :3] = y[:, 3:6]",
    "y = (x * 1).relu_()",
    "x = self.net[2](x)",
    "self.total += x.detach().mean()",
    "x = x - self.total / 50",
    "self.seen.append(x.detach().sum())",
    "self.count += 1; y = y / self.count",
    "with torch.no_grad(): z = x.abs().mean()",
    "torch._foreach_mul_([self.total], 0.9)",
    "torch.aminmax(x.detach(), out=(self.total, torch.empty_like(self.total)))",
    "y = y.t().contiguous().t() * z",
]
BREAKS = [
    "self.seen.append(y.sum().item())",
    "x = x * (2 if x.max() > y.min() else 3)",
    "y = y * random.random()",
    "self.log('mean', x.mean())",
    "x.register_hook(lambda grad: self.seen.append(grad.sum()))",
]


@pytest.mark.parametrize("seed", range(4))
def test_breaks_at_random_places_change_nothing(seed, tmp_path):
    rng = random.Random(seed)
    lines = rng.choices(STATEMENTS, k=14)
    for _ in range(3):
        lines.insert(rng.randrange(len(lines) + 1), rng.choice(BREAKS))
    lines = [
        "x = y = self.net[0](batch[0]); z = 1; torch._dynamo.graph_break()",
        *lines,
        "return F.cross_entropy(x + y, batch[1])",
    ]
    names = dict(globals())
    exec(
        compile("\n    ".join(["def step(self, batch, batch_idx):", *lines]), str(tmp_path / "step.py"), "exec"), names
    )

    class Generated(Net):
        training_step, count = names["step"], 0

        def build(self):
            self.register_buffer("total", torch.zeros(()))
            return nn.ModuleList([nn.Linear(16, 8), nn.Linear(8, 8), nn.BatchNorm1d(8)])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05)

    assert matches_cpu(Generated, tolerance=2e-4, limit_train_batches=4).report.pieced_steps == 4
