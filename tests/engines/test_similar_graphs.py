"""Steps that differ only in which of two like tensors they read. torch_xla alone gives them one program."""

import lightning as L
import pytest
import torch
from harness import Evaluated, assert_same, loader, matches_cpu
from torch import nn
from torch.nn import functional as F

import sparkgap.fabric

pytestmark = pytest.mark.xla


class Twins(Evaluated):
    swapped = False

    def build(self):
        return nn.ModuleList([nn.Linear(16, 4), nn.Linear(16, 4)])

    def on_train_epoch_start(self):
        self.swapped = self.current_epoch == 1

    def both(self, batch):
        """A loss that reads both outputs, and the output of this epoch."""
        first, second = (layer(batch[0]) for layer in self.net)
        return F.cross_entropy(first + second, batch[1]), second if self.swapped else first

    def loss(self, batch):
        # The chosen output takes no gradient, so that the backward passes are alike too.
        loss, chosen = self.both(batch)
        return loss * chosen.detach().abs().mean()


class Logging(Twins):
    def training_step(self, batch, batch_idx):
        loss, chosen = self.both(batch)
        self.log_dict({"loss": loss, "chosen": chosen.mean()})
        return loss


class Manual(Twins):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


@pytest.mark.parametrize(("module", "replay"), [(Twins, True), (Twins, False), (Logging, True), (Logging, False)])
def test_each_variant_of_a_step_runs_its_own_program(module, replay):
    run = matches_cpu(module, replay, max_epochs=2, limit_train_batches=3)
    assert run.steps == ((6, 0) if replay else (0, 6))


def test_under_manual_optimization():
    assert matches_cpu(Manual, max_epochs=2, limit_train_batches=3).steps == (0, 6)


@pytest.mark.parametrize("wrap", [lambda step: step, sparkgap.fabric.replay], ids=["traced", "replayed"])
def test_in_a_fabric_loop(wrap):
    def trained(fabric):
        torch.manual_seed(0)
        twins = Twins()
        twins.forward = twins.loss
        model, optimizer = fabric.setup(twins, torch.optim.SGD(twins.parameters(), lr=0.5))

        @wrap
        def step(batch):
            optimizer.zero_grad()
            fabric.backward(model(batch))
            optimizer.step()

        for index, batch in enumerate(fabric.setup_dataloaders(loader(6))):
            twins.swapped = index > 2
            step(batch)
        return {name: value.cpu() for name, value in twins.state_dict().items()}

    expected, strategy = trained(L.Fabric(accelerator="cpu")), sparkgap.fabric.SingleDeviceXLAStrategy()
    try:
        assert_same(trained(L.Fabric(strategy=strategy)), expected, 2e-5)
    finally:
        strategy.teardown()
