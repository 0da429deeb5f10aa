"""A job under DDP whose steps are replayed."""

import os

import lightning as L
import pytest
import torch
from harness import Counts, InPieces, Net, assert_same, trainer
from models import ByHand, Thawing
from rank import Shared, against_cpu, backend, fabric_loop, main, on_one_cpu, on_ranks, seeded, stand_in, world
from torch import nn
from torch.nn import functional as F

import sparkgap
import sparkgap.fabric


def ours(package=sparkgap, replay="require", **options):
    return on_ranks(backend.ddp, package, replay=replay, **options)


def whole_steps():
    for flags in (
        {},
        {"accumulate_grad_batches": 4, "gradient_clip_val": 0.2},
        {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
        {"precision": "bf16-mixed", "tolerance": 0.02},
    ):
        assert against_cpu(Shared, ours(), **flags).strategy.report().replayed_steps == 6


class Routed(Shared):
    """Each rank has a head of its own. One weight is used in some steps, and one in none, so that it never decays."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(4, 4) for _ in range(world))
        self.sometimes, self.never = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))

    def training_step(self, batch, batch_idx):
        if self.trainer.world_size > 1:
            return self.of_rank(self.global_rank, *batch, batch_idx)
        return sum(self.of_rank(r, *(part[r::world] for part in batch), batch_idx) for r in range(world)) / world

    def of_rank(self, rank, x, y, batch_idx):
        logits = self.heads[rank](self.net(x))
        return F.cross_entropy(logits * self.sometimes if batch_idx % 3 == 1 and rank == 0 else logits, y)


class OneRankBreaks(Routed):
    def of_rank(self, rank, x, y, batch_idx):
        if rank == 1:
            self.seen.append(x.sum().item() > 0)
        return super().of_rank(rank, x, y, batch_idx)


def unused_parameters():
    for flags in ({}, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.2}):
        assert against_cpu(Routed, ours(), **flags).lightning_module.never.tolist() == [1] * 4
    fitter = against_cpu(OneRankBreaks, ours(replay=True), accumulate_grad_batches=2)
    assert fitter.strategy.report().replayed_steps == (0 if fitter.global_rank == 1 else 6)


class Manual(ByHand, Shared):
    pass


class Thaws(Thawing, Shared):
    pass


class ReadsGradients(Shared):
    def on_after_backward(self):
        self.net[0].weight.grad.div_(self.net[2].weight.grad.norm())


class Contrastive(Shared):
    """Its loss needs the rows of all ranks."""

    def training_step(self, batch, batch_idx):
        own = self.net(batch[0])
        everyones = self.all_gather(own, sync_grads=True).flatten(0, -2)
        return (own @ everyones.T).logsumexp(1).mean()


def other_paths():
    against_cpu(Shared, ours(replay=True), callbacks=[InPieces()], accumulate_grad_batches=2)
    for model in (Manual, Thaws, ReadsGradients, Contrastive):
        against_cpu(model, ours(replay=True))


class Normalised(Shared):
    def build(self):
        return nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, sync_dist=True)
        return loss


def as_torchs_ddp():
    """Batch norm sees one rank's rows, so here DDP is the reference. All ranks start from the first one's weights."""

    def fit(replay):
        torch.default_generator.manual_seed(int(os.environ.get("LOCAL_RANK", 0)))
        fitter = trainer(**ours(replay=replay))
        fitter.fit(module := Normalised())
        return module.state_dict(), fitter.logger.rows

    assert_same(fit("require"), fit(False), 1e-4)


def launches():
    """There is a graph on each side of the reduction, and a bucket for each 25 MB."""

    def count(layers, **options):
        class Deep(Shared):
            def build(self):
                return nn.Sequential(*(nn.Linear(16, 16) for _ in range(layers)), nn.Linear(16, 4))

        counts = Counts()
        trainer(**ours(**options), callbacks=[counts], limit_val_batches=0, gradient_clip_val=1).fit(seeded(Deep))
        return [max(counts.per_step(name)[2:]) for name in ("executions", "compiles", "reductions", "operators")]

    if stand_in:
        small, large = count(2), count(30)
        assert small == large and small[:3] == [2, 0, 1] and small[3] <= 10, (small, large)
        assert count(30, bucket_cap_mb=10 * 17 * 16 * 4 / 2**20)[:3] == [2, 0, 4]


def with_fabric():
    expected = fabric_loop(on_one_cpu(), lambda: Net().net)
    assert_same(
        fabric_loop(L.Fabric(**ours(sparkgap.fabric)), lambda: Net().net, sparkgap.fabric.replay), expected, 1e-4
    )
    assert_same(fabric_loop(L.Fabric(**ours(sparkgap.fabric, replay=True)), lambda: Net().net), expected, 1e-4)


def ranks_that_differ():
    module = seeded(Shared)
    module.on_train_start = lambda: module.net[0].requires_grad_(module.global_rank == 0)
    with pytest.raises(RuntimeError, match="ranks differ in which parameters require a gradient"):
        trainer(**ours()).fit(module)


main({"all": [whole_steps, unused_parameters, other_paths, as_torchs_ddp, launches, with_fabric, ranks_that_differ]})
