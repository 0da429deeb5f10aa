"""`torch.inference_mode` works anywhere in a run, and is itself again afterwards."""

import lightning as L
import pytest
import torch
from harness import Evaluated, assert_same, matches_cpu, trainer

import sparkgap.fabric

pytestmark = pytest.mark.xla


class Inferring(Evaluated):
    def training_step(self, batch, batch_idx):
        with torch.inference_mode():
            scale = self.net(batch[0]).view(-1)[:4].abs().mean()
        return self.loss(batch) * scale.clone()

    @torch.inference_mode()
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def on_train_epoch_end(self):
        with torch.inference_mode():
            self.seen.append(self.net[0].weight.t()[0].sum().item())


def assert_untouched():
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    assert torch.autograd.is_multithreading_enabled()
    with torch.inference_mode():
        assert torch.ones(1).is_inference()


@pytest.mark.parametrize("replay", ["require", False])
def test_in_steps_and_hooks(replay):
    matches_cpu(Inferring, replay, limit_train_batches=3)
    assert_untouched()


@pytest.mark.parametrize("replay", ["require", False])
def test_around_a_trainer(replay):
    module = Evaluated()
    expected = trainer("cpu").validate(module, verbose=False)
    with torch.inference_mode():
        assert_same(trainer(replay).validate(module, verbose=False), expected, 2e-5)
        assert torch.is_inference_mode_enabled()
    assert_untouched()


@pytest.mark.parametrize("wrap", [lambda step: step, sparkgap.fabric.replay], ids=["traced", "replayed"])
@pytest.mark.parametrize("starts_within", [False, True])
def test_in_a_fabric_loop(wrap, starts_within):
    layer, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
    expected = layer(x).t()[0].detach()
    fabric = L.Fabric(strategy=sparkgap.fabric.SingleDeviceXLAStrategy())
    try:
        model = None if starts_within else fabric.setup(layer)
        with torch.inference_mode():
            model = model or fabric.setup(layer)
            assert_same(wrap(lambda x: model(x))(fabric.to_device(x)).t()[0], expected, 2e-5)
    finally:
        fabric.strategy.teardown()
    assert_untouched()
