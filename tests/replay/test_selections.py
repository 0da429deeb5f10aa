"""What a boolean mask selects keeps all its rows where that gives the CPU's result, so that one program serves."""

import contextlib
import random
import re

import pytest
import torch
from harness import Counts, InPieces, Net, assert_same, fit, loader, marked_line, matches_cpu
from replay.capturing import Captured
from torch import nn
from torch.nn import functional as F
from torchmetrics import CatMetric, MeanSquaredError
from torchmetrics.classification import MulticlassAccuracy

from sparkgap.report.record import Unreplayable

# Each case gets scores `x` [2, 3, 4], labels `y` and a mask `m` [2, 3], and weights `w` [4, 4].


def assigning(x, y, m, w):
    x = x.clone()
    x[m] = w[0]
    x[m] *= 2
    x[~m, :2] = w[:1, 2:]
    return x


def copying(x, y, m, w):
    result = torch.zeros(4, 2, 3, device=x.device)
    result[1:, m] = (x[m] @ w).relu_().transpose(0, 1)[:3]
    return result


def changing_afterwards(x, y, m, w):
    x, m = x.clone(), m.clone()
    rows = x.detach()[m]
    x.zero_()
    m.logical_not_()
    return rows.sum() + (x + 1)[m].sum()


def log_depth(x, y, m, w):
    gap = (x[m].abs() + 1).log() - w[0]
    return (gap.var() + 0.15 * gap.mean() ** 2).sqrt()


def counting(x, y, m, w):
    rows = x[m]
    return (rows.argmax(1) == y[m]).sum() / len(rows) + rows.view(rows.size(0), 2, 2)[:, 0].sum() / rows.numel()


def expert(x, y, m, w):
    result, (sequences, tokens) = torch.zeros(6, 4, device=x.device), torch.where(m)
    return result.index_add_(0, sequences * 3 + tokens, F.silu(x[sequences, tokens] @ w) * w[sequences, tokens, None])


KEPT = {
    **{each.__name__: each for each in (assigning, copying, changing_afterwards, log_depth, counting, expert)},
    "classes": lambda x, y, m, w: F.cross_entropy(F.linear(x[m], w), y[m]),
    "smoothed": lambda x, y, m, w: F.cross_entropy(
        x[m], y[m], w[0].detach().abs(), ignore_index=2, label_smoothing=0.1
    ),
    "unreduced": lambda x, y, m, w: (F.nll_loss(x[m].log_softmax(1), y[m], reduction="none") * w[0][y[m]]).sum(),
    "one hot": lambda x, y, m, w: F.binary_cross_entropy_with_logits(x[m], F.one_hot(y[m], 4).float()),
    "mask made twice": lambda x, y, m, w: F.cross_entropy(x[m & (y > 0)], y[m & (y > 0)] - 1),
    "squares": lambda x, y, m, w: (
        F.mse_loss(x[m], x[m].detach().tanh()) + F.l1_loss(x[m], x[m] * w[0], reduction="sum")
    ),
    "binary": lambda x, y, m, w: F.binary_cross_entropy(x[m].sigmoid()[:, 0], (y[m] > 1).float()),
    "divergence": lambda x, y, m, w: F.kl_div(x[m].log_softmax(-1), (x[m] @ w).softmax(-1), reduction="batchmean"),
    "elements": lambda x, y, m, w: F.smooth_l1_loss(x.masked_select(x > 0), torch.masked_select(x * w[0], x > 0)),
    "accuracy": lambda x, y, m, w: (x[m].max(1).indices == y[m]).float().mean(),
    "gathered": lambda x, y, m, w: x[m].gather(1, y[m].unsqueeze(1)).squeeze(1).mean(),
    "columns": lambda x, y, m, w: x[m].mean(0) + x[m].sum(dim=0) + torch.mean(x[m], dim=(0, 1), keepdim=True),
    "later dimensions": lambda x, y, m, w: x[:, m[0]].mean(1) + x[None, 1, m[1], 2:].sum() + x[..., w[0] > 0].mean(),
    "standardised": lambda x, y, m, w: (x[m] / (w[0] + x[m].abs().mean() + 9)).sum(),
    "spread": lambda x, y, m, w: torch.stack([x[m].std(), x[m].var(unbiased=False), (x[m] * 0).std(), x[m].norm()]),
    "verdicts": lambda x, y, m, w: torch.stack([(x[m] > 1).any(), (x[m] > -2).all()]),
    "directions": lambda x, y, m, w: F.cosine_similarity(F.normalize(x[m]), x[m] + w[0]).sum(),
    "found": lambda x, y, m, w: F.cross_entropy(x[torch.where(m)], y[m.nonzero(as_tuple=True)]),
    "in a row": lambda x, y, m, w: x[0].index_select(0, m[0].nonzero().squeeze(1)).sum() + m.nonzero()[:, 1].sum(),
    "safe division": lambda x, y, m, w: x[m].sum() / max(1, len(x[m])) + y[m].sum() / (x[m].shape[0] + 1e-6),
    "joined": lambda x, y, m, w: torch.where(x[m] > 0, torch.cat(x[m].chunk(2, 1)[::-1], 1), w[1]).sum(),
}
if torch.__version__ >= "2.11":  # Before, Dynamo needs the count for these.
    KEPT["layer norm"] = lambda x, y, m, w: F.layer_norm(x[m], [4], w[0]).sum()
if torch.__version__ >= "2.12":
    KEPT["soft labels"] = lambda x, y, m, w: F.cross_entropy(x[m], F.one_hot(y[m], 4).float())


def shared_and_written(x, y, m, w):
    rows = x[m]
    rows.mul_(2)
    return rows.sum()


def written_between(x, y, m, w):
    y = y.clone()
    first = y > 0
    y.copy_(y.flip(1))
    return (x[first][:, 0] * y[y > 0]).sum()


def written_through_data(x, y, m, w):
    m = m.clone()
    rows = x[m]
    m.data.copy_(m.flip(1))
    return (rows * x[m]).sum()


def assigned_elsewhere(x, y, m, w):
    x = x.clone()
    x[m.flip(1)] = x[m]
    return x


REFUSED = {
    **{each.__name__: each for each in (shared_and_written, written_between, written_through_data, assigned_elsewhere)},
    "returned": lambda x, y, m, w: x[m],
    "count returned": lambda x, y, m, w: len(x[m]),
    "branch": lambda x, y, m, w: x[m].sum() if len(x[m]) else x.sum(),
    "two masks": lambda x, y, m, w: (x[m] * x[m.flip(1)]).sum(),
    "two draws": lambda x, y, m, w: (x[torch.rand(2, 3) < 2] * x[torch.rand(2, 3) < 2]).sum(),
    "softmax of rows": lambda x, y, m, w: x[m].softmax(0).square().sum(),
    "normalised rows": lambda x, y, m, w: F.normalize(x[m], dim=-2).sum(),
    "running sum": lambda x, y, m, w: x[m].cumsum(0).sum(),
    "pairs": lambda x, y, m, w: (x[m] @ x[m].t()).sum(),
    "all against all": lambda x, y, m, w: F.cosine_similarity(x[m][:, None], x[m][None], dim=0).sum(),
    "regrouped": lambda x, y, m, w: x[m].reshape(4, -1)[0].sum(),
    "row of rows": lambda x, y, m, w: x[m][y[m]].sum(),
    "gathered rows": lambda x, y, m, w: x[m].gather(0, y[m][:, None]).sum(),
    "first": lambda x, y, m, w: x[m][:2].sum(),
    "median": lambda x, y, m, w: x[m].median(),
    "places in rows": lambda x, y, m, w: x[m].index_select(0, y[m] * 0).sum(),
    "added to rows": lambda x, y, m, w: x[m].index_add(0, y[m] * 0, x[m]).square().sum(),
    "fixed count": lambda x, y, m, w: (x[m] * w).sum(),
    "squeezed": lambda x, y, m, w: x[m][:, :1].squeeze().sum(0),
    "labels as classes": lambda x, y, m, w: F.cross_entropy(x[m][:, 0], x[m][:, 1]),
    "batch norm": lambda x, y, m, w: F.batch_norm(x[m], None, None, training=True).square().sum(),
    "nested": lambda x, y, m, w: x[m][y[m] > 0].sum(),
}


def operands(seed, share):
    """Outside the mask, scores and labels are as wild as they are in padding."""
    generator = torch.Generator().manual_seed(seed)
    x, w = torch.randn(2, 3, 4, generator=generator), torch.randn(4, 4, generator=generator)
    y, m = torch.randint(4, (2, 3), generator=generator), torch.rand(2, 3, generator=generator) < share
    wild = torch.tensor([torch.nan, torch.inf, 0, -1e30])
    return torch.where(m[..., None], x, wild).requires_grad_(), y.masked_fill(~m, 255), m, w.requires_grad_()


def outcome(function, x, y, m, w):
    result = function(x, y, m, w)
    weights = torch.linspace(1, 2, result.numel()).view(result.shape)
    return result, result.requires_grad and torch.autograd.grad(result, [x, w], weights, allow_unused=True)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", KEPT)
def test_the_result_and_the_gradients_are_those_of_the_selection(name):
    captured = Captured(KEPT[name])
    for seed, share in enumerate([0.5, 0, 1, *[0.2, 0.7] * 8]):
        given = operands(seed, share)
        if name in ("elements", "later dimensions"):  # They read beyond the mask.
            given = (given[0].detach().nan_to_num(0, 0).clamp(-3, 3).requires_grad_(), *given[1:])
        assert_same(outcome(captured, *given), outcome(KEPT[name], *given), 1e-5, f"seed {seed}")


def test_extremes_need_a_chosen_element():
    def extremes(x, y, m, w):
        return x[m].clamp(max=1).max() + torch.amin(x[m]) + y[m].max() - y[m].min()

    for seed in range(8):
        assert_same(outcome(Captured(extremes), *operands(seed, 0.8)), outcome(extremes, *operands(seed, 0.8)), 1e-6)
    with pytest.raises(RuntimeError, match=r"max\(\) got a mask that chooses nothing"):
        Captured(extremes)(*operands(0, 0))


@pytest.mark.parametrize("name", REFUSED)
def test_a_selection_whose_rows_meet_or_are_seen_keeps_its_shape(name):
    with pytest.raises(Unreplayable, match="shape depends on data"):
        Captured(REFUSED[name])(*operands(0, 0.5))


STEPS = (
    *(
        "A.softmax(D)",
        "F.normalize(A, dim=D)",
        "A.sum(D)",
        "A.mean(D, True)",
        "A.max(D)[0]",
        "A.var()",
        "A.norm(dim=D)",
    ),
    *("A.unsqueeze(D)", "A.squeeze(D)", "A.transpose(D, D)", "A.reshape(-1, 2, 2)", "A.reshape(2, -1, 2)", "A[:, 0]"),
    *("A * B", "A @ B", "w @ A", "F.linear(A, w, w[0])", "torch.cat([A, B], D)", "A.chunk(2, D)[0]", "A / len(B)"),
    *("F.cosine_similarity(A, B, D)", "A.mul_(2)", "A.add_(B)", "F.mse_loss(A, B)", "A.gather(D, (B > 0).long())"),
    *("F.cross_entropy(A, B.argmax(1), reduction='none')", "A[(B > 0).long()]", "A.cumsum(D)", "A.flip(D)"),
)


def random_function(generator):
    """Three operations on two selections, which the CPU accepts for two counts."""
    lines = ["v0 = x[m]", f"v1 = {generator.choice(['x[m] * 2', 'x[m, :1]', 'x.permute(2, 0, 1)[:, m]', 'w[0]'])}"]
    while len(lines) < 5:
        parts = {
            "A": [f"v{len(lines) - 1}"],
            "B": [f"v{each}" for each in range(len(lines))],
            "D": ["-2", "-1", "0", "1"],
        }
        step = re.sub("[ABD]", lambda found, parts=parts: generator.choice(parts[found[0]]), generator.choice(STEPS))
        body = [*lines, f"v{len(lines)} = {step}", f"return v{len(lines)}.sin().sum()"]
        with contextlib.suppress(RuntimeError, IndexError, TypeError, ValueError):
            exec("\n    ".join(["def function(x, y, m, w):", *body]), scope := dict(globals()))
            for share in (0.6, 1):
                outcome(scope["function"], *operands(0, share))
            lines = body[:-1]
    return scope["function"], body


@pytest.mark.filterwarnings("ignore")
def test_any_chain_of_operations_is_right_or_refused():
    generator, kept = random.Random(0), 0
    for _ in range(60):
        function, body = random_function(generator)
        with contextlib.suppress(Unreplayable):
            assert_same(
                outcome(Captured(function), *operands(0, 0.6)), outcome(function, *operands(0, 0.6)), 1e-4, body
            )
            kept += 1
    assert 20 < kept < 50


class Masked(Net):
    def train_dataloader(self):
        return loader(7)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        chosen = torch.arange(len(batch[1])) % 8 < self.global_step % 8
        return batch[0], batch[1].masked_fill(~chosen, -1)

    def loss(self, batch):
        hidden = self.net[:2](batch[0])[batch[1] >= 0]
        return nn.CrossEntropyLoss()(self.net[2](hidden), batch[1][batch[1] >= 0])


class Everything(Masked):
    def loss(self, batch):
        x, y = self.net(batch[0])[:6].view(2, 3, 4), batch[1][:6].view(2, 3)
        results = [case(x, y, y >= 0, self.net[2].weight[:, :4]) for case in KEPT.values()]
        self.seen.append([result.detach() for result in results])
        return sum(result.float().mean() for result in results) / len(results)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch[0], batch[1].masked_fill(torch.arange(8) > self.global_step + 1, -1)


@pytest.mark.xla
@pytest.mark.parametrize("model", [Masked, Everything])
def test_one_program_serves_every_count(model):
    counts = Counts()
    assert matches_cpu(model, "require", callbacks=lambda: [counts]).steps == (7, 0)
    assert counts.per_step("compiles")[-4:] == [0] * 4


@pytest.mark.xla
@pytest.mark.parametrize("most", [2**20, 1], ids=["on the host", "on the device"])
def test_a_metric_gets_the_chosen_rows_alone(most, monkeypatch):
    class Measured(Masked):
        def __init__(self):
            super().__init__()
            self.accuracy, self.error, self.all = MulticlassAccuracy(4), MeanSquaredError(), CatMetric()

        def training_step(self, batch, batch_idx):
            chosen = torch.cat([batch[1][:7] >= 0, batch[1][7:] < 9])
            scores, labels = self.net(batch[0])[chosen], batch[1][chosen].abs()
            self.log("accuracy", self.accuracy(scores.argmax(1), target=labels))
            self.error.update(batch[0].T[:, batch[1] < 0].contiguous(), batch[0].T[:, batch[1] < 0].tanh().contiguous())
            self.all.update(scores[:, 0].detach())
            return F.cross_entropy(scores, labels)

        def on_train_end(self):
            self.seen += [self.accuracy.compute(), self.error.compute(), self.all.compute()]

    monkeypatch.setattr("sparkgap.replay.metrics.MAX_ELEMENTS", most)
    assert matches_cpu(Measured, "require", max_steps=7 if most > 1 else 2).report.traced_steps == 0


@pytest.mark.xla
def test_so_does_one_piece_also_once_the_batch_has_had_another_size():
    class Uneven(Masked):
        def train_dataloader(self):
            return loader(4, extra_rows=5)

        def loss(self, batch):
            rows = self.net(batch[0])[batch[1] >= 0]
            return super().loss(batch) + rows.view(len(rows), 2, 2).square().sum() / rows.numel()

    counts = Counts()
    run = matches_cpu(Uneven, callbacks=lambda: [counts, InPieces()], max_epochs=3)
    assert (run.report.pieced_steps, run.report.cpu_operators) == (15, {})
    assert counts.per_step("compiles")[-4:] == [0] * 4


@pytest.mark.xla
@pytest.mark.parametrize("callbacks", [list, lambda: [InPieces()]], ids=["whole", "pieces"])
def test_a_mask_on_the_host(callbacks):
    class Hiding(Masked):
        def on_train_batch_start(self, batch, batch_idx):
            self.hidden = torch.arange(8) <= batch_idx

        def loss(self, batch):
            x = batch[0].clone()
            x[self.hidden] = self.net[0].weight[0]
            return F.mse_loss(self.net(x)[self.hidden], batch[0][self.hidden, :4])

    counts = Counts()
    run = matches_cpu(Hiding, callbacks=lambda: [counts, *callbacks()])
    assert not run.report.cpu_operators and counts.per_step("compiles")[-3:] == [0] * 3


@pytest.mark.xla
def test_autocast_gives_the_cpus_dtypes():
    class Noting(Masked):
        def loss(self, batch):
            rows = self.net(batch[0])[batch[1] >= 0].detach()
            self.seen.append([rows.mean(), rows.std(), rows.sum() / len(rows), F.mse_loss(rows, rows * 2)])
            return super().loss(batch)

    matches_cpu(Noting, "require", tolerance=1e-2, precision="bf16-mixed")


@pytest.mark.xla
def test_a_label_out_of_range_raises_if_it_is_chosen():
    class Shifted(Masked):
        def loss(self, batch):
            return super().loss((batch[0], batch[1] * 9))

    with pytest.raises(IndexError):
        fit(Shifted, "require")


@pytest.mark.xla
def test_the_report_names_a_selection_that_keeps_its_shape():
    class Sorting(Masked):
        def loss(self, batch):
            rows = self.net(batch[0])[batch[1] >= 0]  # here
            return rows.cumsum(0).sum()

    with pytest.raises(RuntimeError, match=f"{marked_line(Sorting)} makes a tensor whose shape depends on data"):
        fit(Sorting, "require")
