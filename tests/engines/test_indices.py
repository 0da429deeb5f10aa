"""An index or a label out of range raises, as on the CPU, although the device reports it late."""

import re
from pathlib import Path

import lightning as L
import pytest
import torch
from harness import Counts, Evaluated, Net, fit, loader, marked_line, matches_cpu, trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn import functional as F

import sparkgap.fabric

pytestmark = pytest.mark.xla
both_ways = pytest.mark.parametrize("replay", [True, False], ids=["replayed", "traced"])


def batches(count, bad):
    data = list(loader(count))
    data[bad][1][3] = 4
    return torch.utils.data.DataLoader(data, batch_size=None)


class Labelled(Evaluated):
    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])  # here


class Silent(Labelled):
    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.loss(batch)


MESSAGE = re.escape(f"Label 4 is out of range in cross_entropy at {marked_line(Labelled)}, which takes 0 to 3.")


@pytest.fixture
def fabric():
    fabric = L.Fabric(strategy=sparkgap.fabric.SingleDeviceXLAStrategy())
    fabric.launch()
    fabric.setup(torch.nn.Linear(1, 1))
    yield fabric
    fabric.strategy.teardown()


@both_ways
def test_a_bad_label_stops_the_fit_within_a_step_and_the_model_comes_back(replay):
    module, fitter = Labelled(), trainer(replay, limit_val_batches=0, log_every_n_steps=50)
    with pytest.raises(IndexError, match=MESSAGE):
        fitter.fit(module, batches(8, bad=3))
    assert fitter.global_step <= 5
    assert all(parameter.is_cpu for parameter in module.parameters())


@both_ways
@pytest.mark.parametrize("saves", [True, False])
def test_in_the_last_step_of_a_fit_that_reads_nothing(replay, saves):
    module, callbacks = Silent(), [ModelCheckpoint("saved")] * saves
    fitter = trainer(replay, limit_val_batches=0, callbacks=callbacks, enable_checkpointing=saves)
    with pytest.raises(IndexError, match=MESSAGE):
        fitter.fit(module, batches(3, bad=2))
    assert not list(Path().rglob("*.ckpt"))
    assert all(parameter.is_cpu for parameter in module.parameters())


@both_ways
@pytest.mark.parametrize("module", [Labelled, Silent])
def test_in_the_last_step_of_an_evaluation(replay, module):
    with pytest.raises(IndexError, match=MESSAGE):
        trainer(replay).validate(module(), batches(3, bad=2), verbose=False)


@both_ways
def test_a_fit_that_reads_nothing_does_not_go_on_for_ever(replay):
    fitter = trainer(replay, limit_val_batches=0)
    with pytest.raises(IndexError, match=MESSAGE):
        fitter.fit(Silent(), batches(120, bad=0))
    assert fitter.global_step < 110


@both_ways
def test_the_check_costs_no_program_and_no_transfer(replay):
    class Unchecked(Net):
        def loss(self, batch):
            return (self.net(batch[0])[:, 0] - batch[1]).square().mean()

    def costs(module):
        counts = Counts()
        fit(module, replay, callbacks=lambda: [counts], limit_train_batches=7)
        return {name: counts.per_step(name)[3:] for name in counts.METRICS}

    assert costs(Net) == costs(Unchecked)


@both_ways
def test_ignored_labels_are_no_error(replay):
    class Ignoring(Net):
        def loss(self, batch):
            logits, labels = self.net(batch[0]), batch[1]
            padded = F.cross_entropy(logits, labels.masked_fill(labels == 0, -100))
            return padded + F.cross_entropy(logits, labels.masked_fill(labels == 1, 9), ignore_index=9)

    matches_cpu(Ignoring, replay, limit_train_batches=3)


@pytest.mark.parametrize("wrap", [lambda step: step, sparkgap.fabric.replay], ids=["traced", "replayed"])
def test_fabric_writes_no_checkpoint(fabric, wrap):
    model = fabric.setup(torch.nn.Embedding(4, 2))
    step = wrap(lambda indices: model(indices).sum())
    step(fabric.to_device(torch.tensor([0, 4])))
    with pytest.raises(IndexError, match=r"Index 4 is out of range in embedding at .*test_indices.py"):
        fabric.save("model.ckpt", {"model": model})
    assert not Path("model.ckpt").exists()


# Each takes a 4 x 4 matrix and four indices, with the lowest index that is valid.
OPERATIONS = {
    "nll_loss": (0, lambda x, i: F.nll_loss(x, i)),
    "nll_loss of images": (0, lambda x, i: F.nll_loss(x.view(1, 4, 2, 2), i.view(1, 2, 2))),
    "cross_entropy of sequences": (0, lambda x, i: F.cross_entropy(x[None], i[None], label_smoothing=0.1)),
    "cross_entropy of one row": (0, lambda x, i: F.cross_entropy(x[0], i[0])),
    "one_hot": (0, lambda x, i: F.one_hot(i, 4)),
    "embedding": (0, lambda x, i: F.embedding(i, x)),
    "embedding_bag": (0, lambda x, i: F.embedding_bag(i[None], x)),
    "index_select": (0, lambda x, i: x.index_select(1, i)),
    "gather": (0, lambda x, i: x.gather(1, i[:, None])),
    "scatter": (0, lambda x, i: x.scatter(1, i[:, None], 2.0)),
    "scatter_add_": (0, lambda x, i: x.clone().scatter_add_(1, i[:, None], x)),
    "index_add": (0, lambda x, i: x.index_add(0, i, x, alpha=2)),
    "index_fill": (-4, lambda x, i: x.index_fill(0, i, 2.0)),
    "indexing": (-4, lambda x, i: x[:, i]),
    "indexing from the host": (-4, lambda x, i: x[i.cpu()]),
    "index_put_": (-4, lambda x, i: x.clone().index_put_((i,), x, accumulate=True)),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_takes_the_range_that_the_cpu_takes(fabric, name):
    (low, operation), x = OPERATIONS[name], torch.arange(16.0).view(4, 4)

    def result(first, device):
        return operation(x.to(device), torch.tensor([first, 1, 2, 3]).to(device)).cpu()

    torch.testing.assert_close(result(low, fabric.device), result(low, "cpu"))
    for bad in (low - 1, 4):
        with pytest.raises((IndexError, RuntimeError)):
            result(bad, "cpu")
        with pytest.raises(IndexError, match=f" {bad} is out of range .* takes {low} to 3"):
            result(bad, fabric.device)
