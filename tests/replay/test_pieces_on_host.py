"""A small piece whose shapes never settle is computed on the host, with the CPU's result and no further compile."""

import pytest
import torch
from harness import Counts, Net, loader, marked_line, matches_cpu
from torch.nn import functional as F

pytestmark = pytest.mark.xla
ON_HOST = "gets more than 2 shapes, and is computed on the host"


@pytest.fixture(autouse=True)
def few_variants(monkeypatch):
    monkeypatch.setattr("sparkgap.replay.pieces.piece.MAX_VARIANTS", 2)


class Masked(Net):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def train_dataloader(self):
        return loader(7)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return *batch, torch.arange(8) < 2 + self.global_step

    def loss(self, batch):
        hidden, labels = self.net[0](batch[0])[batch[2]], batch[1][batch[2]]
        return self.head(hidden, labels)

    def head(self, hidden, labels):
        return F.cross_entropy(self.net[2](hidden.cumsum(0).tanh()), labels)  # here


class WithDevices(Masked):
    def head(self, hidden, labels):
        ranks = torch.arange(len(hidden), device=hidden.device) + torch.ones((), device=str(hidden.device))
        self.kept = hidden.T * ranks
        self.seen.append((self.kept.device == self.device, self.kept.requires_grad, (labels + 1).requires_grad))
        return super().head(self.kept.T.reshape(hidden.shape) / 4, labels)


class Penalised(Masked):
    def head(self, hidden, labels):
        loss = super().head(hidden, labels)
        return loss + torch.autograd.grad(loss, hidden, create_graph=True)[0].square().sum()


class InPlace(Masked):
    def head(self, hidden, labels):
        self.seen.append(labels)
        return super().head(hidden, labels.clamp_(max=2))


def is_on_host(run):
    return ON_HOST in [each.reason for each in run.report.fallbacks]


def test_a_loss_on_masked_rows_stops_compiling(engine):
    counts = Counts()
    run = matches_cpu(Masked, callbacks=lambda: [counts])
    assert (run.report.pieced_steps, run.report.traced_steps) == (7, 0)
    assert [each.location for each in run.report.fallbacks if each.reason == ON_HOST] == [marked_line(Masked)]
    if engine.name == "jax":  # torch_xla compiles the indexing itself.
        assert counts.per_step("compiles")[-3:] == [0] * 3


@pytest.mark.parametrize("model", [WithDevices, Penalised])
def test_the_result_is_the_cpus(model):
    assert is_on_host(matches_cpu(model))


def test_autocast_applies_there_too():
    class Noting(Masked):
        def head(self, hidden, labels):
            logits = self.net[2](hidden.flip(0))
            self.seen.append((logits * 2).detach())
            return F.cross_entropy(logits, labels)

    assert is_on_host(matches_cpu(Noting, tolerance=1e-2, precision="bf16-mixed"))


def test_a_piece_that_changes_an_operand_stays_on_the_device():
    assert not is_on_host(matches_cpu(InPlace))


def test_a_large_piece_stays_on_the_device(monkeypatch):
    class Widening(Masked):
        def head(self, hidden, labels):
            return super().head((hidden[:, None] * hidden[..., None]).mean(1), labels)

    monkeypatch.setattr("sparkgap.replay.pieces.on_host.MAX_ELEMENTS", 1000)
    assert not is_on_host(matches_cpu(Widening))
