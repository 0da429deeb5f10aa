"""Steps that differ only in which of two like tensors they read. torch_xla alone gives them one program."""

import random

import lightning as L
import pytest
import torch
from harness import Evaluated, assert_same, loader, matches_cpu
from models import ByHand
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


class Manual(ByHand, Twins):
    pass


class Storing(Twins):
    """The chosen output is only kept: in a hook, through a view that is gone at once, and by a read in mid-step."""

    def __init__(self):
        super().__init__()
        self.register_buffer("kept", torch.zeros(2, 8, 4))

    def loss(self, batch):
        loss, chosen = self.both(batch)
        self.kept[0] = chosen.detach()
        self.seen.append((loss + chosen.mean()).item())
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        with torch.no_grad():
            loss, chosen = self.both(batch)
            self.seen += [loss, chosen.sin()]


def test_work_that_is_only_stored_or_read():
    matches_cpu(Storing, False, max_epochs=2, limit_train_batches=3, limit_val_batches=0)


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


def wired(x, y, chance):
    """Whatever `chance` picks, the operators and the shapes are the same, and so is torch_xla's own key."""
    pair = [x.sin(), y.sin()]
    total = pair[0] + pair[1]
    for _ in range(2):
        pair = [chance.choice(pair) * side for side in pair]
        total = total + (pair[0] - pair[1])
    return total, chance.choice(pair).cos()


def through_a_view(values, cut):
    target = torch.zeros(2, 3, device=values[0].device)
    target[1] = values.pop()
    cut()
    return [*values, target]


ENDINGS = {
    "cut": lambda values, cut: cut() or values,
    "stored through a view": through_a_view,
    "item": lambda values, _: (values[0] + values[1]).sum().item(),
    "cpu": lambda values, _: torch.stack(values).cpu(),
    "copy": lambda values, _: torch.empty(2, 3).copy_(torch.stack(values)),
    "operator on the host": lambda values, _: torch.stack(values).unique(),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_random_wirings_give_the_cpus_result(ending):
    def results(fabric):
        layer = nn.Linear(1, 1)
        _, optimizer = fabric.setup(layer, torch.optim.SGD(layer.parameters()))
        torch.manual_seed(0)
        inputs = [fabric.to_device(torch.randn(3)) for _ in range(2)]
        return [ENDINGS[ending](list(wired(*inputs, random.Random(seed))), optimizer.step) for seed in range(10)]

    expected, strategy = results(L.Fabric(accelerator="cpu")), sparkgap.fabric.SingleDeviceXLAStrategy()
    try:
        assert_same(results(L.Fabric(strategy=strategy)), expected, 2e-5)
    finally:
        strategy.teardown()
