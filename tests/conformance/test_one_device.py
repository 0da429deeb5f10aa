"""What holds on one device of any backend."""

import copy
import os
import pickle
import signal

import lightning as L
import models
import pytest
import pytorch_lightning
import torch
from harness import QUIET, Evaluated, Net, assert_same, fit, loader, trainer
from lightning.pytorch.callbacks import DeviceStatsMonitor, ModelCheckpoint
from torch import nn
from torch.nn import functional as F
from torch.utils import checkpoint as activations

import sparkgap
import sparkgap.fabric
import sparkgap.standalone


@pytest.fixture
def tolerance(request):
    torch.set_float32_matmul_precision("highest")
    return 1e-3 if request.config.getoption("hardware") else 5e-5


@pytest.fixture
def on_device(backend):
    return lambda **options: {"strategy": backend.strategy(sparkgap, **options), "devices": 1}


class Random(Evaluated):
    def build(self):
        return nn.Sequential(nn.Linear(16, 32), nn.Dropout(0.5), nn.Linear(32, 4))

    def train_dataloader(self):
        return loader(4, shuffle=True)


@pytest.mark.parametrize("model", [models.MLP, models.CNN, models.Transformer, models.LSTM, models.GAN])
def test_parity_with_the_cpu(model, backend, on_device, tolerance):
    def where():
        note = lambda _, module, *__: devices.add(next(module.parameters()).device.type)  # noqa: E731
        return [L.pytorch.callbacks.LambdaCallback(on_train_batch_end=note)]

    devices, flags = set(), {} if model is models.GAN else {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    run = fit(model, callbacks=where, **flags, **on_device())
    assert_same(run.observed(), fit(model, "cpu", **flags).observed(), tolerance)
    assert devices == {backend.device_type}


def test_every_loop_keeps_weights_tied(on_device, tolerance):
    def through_all_loops(options):
        torch.manual_seed(0)
        module, results = models.Transformer(), []
        module.predict_step = module.loss
        for loop in ("validate", "fit", "test", "predict", "fit"):
            results.append(getattr(trainer(**options()), loop)(module))
            assert module.net[0].weight is module.net[2].weight and module.net[0].weight.is_cpu
        return results, module.state_dict()

    assert_same(through_all_loops(on_device), through_all_loops(lambda: {"accelerator": "cpu"}), tolerance)


@pytest.mark.parametrize(
    ("precision", "weights", "products"),
    [
        ("32-true", torch.float32, torch.float32),
        ("bf16-true", torch.bfloat16, torch.bfloat16),
        ("bf16-mixed", torch.float32, torch.bfloat16),
    ],
)
def test_precision(precision, weights, products, on_device):
    class Noting(models.MLP):
        def loss(self, batch):
            logits = self.net(batch[0])
            self.dtypes = self.net[0].weight.dtype, logits.dtype
            return F.cross_entropy(logits.float(), batch[1])

    run, expected = fit(Noting, precision=precision, **on_device()), fit(Noting, "cpu", precision=precision)
    assert run.module.dtypes == (weights, products)
    assert_same(run.module.state_dict(), expected.module.state_dict(), 0.02)


def test_another_precision_names_the_nearest(on_device):
    with pytest.raises(ValueError, match=r"'16-true' is not supported.*nearest is 'bf16-true'"):
        trainer(precision="16-true", **on_device())


def test_seeding_reaches_the_device(on_device):
    def weights(seed):
        module = copy.deepcopy(start)
        return fit(lambda: module, seed=seed, **on_device()).module.net[0].weight

    start = Random()
    start.train_dataloader = loader
    assert torch.equal(weights(1), weights(1)) and not torch.equal(weights(1), weights(2))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_region_draws_the_same_dropout(on_device, reentrant):
    class Recomputing(Net):
        def training_step(self, batch, batch_idx):
            x = torch.ones_like(batch[0]).requires_grad_()
            kept = activations.checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=reentrant)
            kept.sum().backward()
            self.seen.append(torch.equal(x.grad.cpu(), 2 * kept.cpu()))
            return self.loss(batch)

    assert fit(Recomputing, limit_train_batches=2, **on_device(replay=False)).module.seen == [True, True]


@pytest.mark.parametrize("after_the_fit", [False, True])
def test_a_resume_equals_the_unbroken_run(on_device, after_the_fit):
    saver = lambda: [ModelCheckpoint(".", "first")]  # noqa: E731
    first = fit(Random, callbacks=saver, enable_checkpointing=True, **on_device())
    if after_the_fit:
        first.trainer.save_checkpoint("first.ckpt")
    checkpoint = torch.load("first.ckpt", weights_only=True)
    assert {leaf.device.type for leaf in torch.utils._pytree.tree_leaves(checkpoint) if torch.is_tensor(leaf)} == {
        "cpu"
    }
    resumed = fit(Random, seed=5, ckpt_path="first.ckpt", max_epochs=3, **on_device())
    assert_same(resumed.module.state_dict(), fit(Random, max_epochs=3, **on_device()).module.state_dict(), 1e-6)
    assert fit(Random, "cpu", ckpt_path="first.ckpt", max_epochs=2).trainer.global_step == 8


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_leaves_a_whole_step(number, on_device, tolerance):
    class Stopped(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            optimizer.register_step_post_hook(lambda *_: self.global_step == 2 and os.kill(os.getpid(), number))
            return optimizer

    L.seed_everything(0)
    module, fitter = Stopped(), trainer(enable_checkpointing=True, logger=False, **on_device())
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(SystemExit):
            fitter.fit(module)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_same(module.state_dict(), fit(Net, "cpu", max_steps=3).module.state_dict(), tolerance)
    if number == signal.SIGTERM:
        assert torch.load("checkpoints/last-sigterm.ckpt", weights_only=True)["global_step"] == 3


def test_stats(backend, on_device):
    logged = fit(Net, callbacks=lambda: [DeviceStatsMonitor(cpu_stats=False)], **on_device()).trainer.logger.rows
    stats = {key.partition("/")[2]: value for row in logged for key, value in row.items() if "/" in key}
    names = ("InUse", "MaxInUse", "Limit")
    if backend.name != "hpu":
        names = ("memory in use (MB)", "avg. peak memory (MB)", "memory limit (MB)")
    used, peak, limit = map(stats.get, names)
    assert 0 < used <= peak < limit


def loop(fabric, steps, resume=False):
    L.seed_everything(0)
    module = Random()
    optimizer = torch.optim.AdamW(module.parameters(), lr=0.01)
    module.net[1].p = 0.5 if resume is not None else 0
    net, optimizer = fabric.setup(module.net, optimizer)
    state = {"net": net, "optimizer": optimizer}
    if resume:
        fabric.load("loop.ckpt", state)
    x, y = fabric.to_device(loader().dataset[:8])
    for _ in range(steps):
        optimizer.zero_grad()
        fabric.backward(F.cross_entropy(net(x), y))
        optimizer.step()
    fabric.save("loop.ckpt", state)
    fabric.strategy.teardown()
    return torch.load("loop.ckpt", weights_only=True)["net"]


def test_fabric(backend, tolerance):
    def fabric(**options):
        return L.Fabric(strategy=backend.strategy(sparkgap.fabric), devices=1, **options)

    assert_same(loop(fabric(), 5, None), loop(L.Fabric(accelerator="cpu"), 5, None), tolerance)
    mixed = loop(fabric(precision="bf16-mixed"), 5, None)
    assert_same(mixed, loop(L.Fabric(accelerator="cpu", precision="bf16-mixed"), 5, None), 0.02)
    unbroken = loop(fabric(), 5)
    loop(fabric(), 2)
    assert_same(loop(fabric(), 3, resume=True), unbroken, 1e-6)


def test_the_standalone_namespace(backend, tolerance):
    class Standalone(pytorch_lightning.LightningModule):
        build, loss, training_step = Net.build, Net.loss, Net.training_step
        configure_optimizers, train_dataloader = Net.configure_optimizers, Net.train_dataloader

    L.seed_everything(0)
    module = Standalone()
    module.net = module.build()
    pytorch_lightning.Trainer(strategy=backend.strategy(sparkgap.standalone), devices=1, max_epochs=1, **QUIET).fit(
        module
    )
    assert_same(module.state_dict(), fit(Net, "cpu").module.state_dict(), tolerance)
    with pytest.raises(ValueError, match=f"from sparkgap.standalone import {backend.single}"):
        pytorch_lightning.Trainer(strategy=backend.strategy(sparkgap))


def test_a_strategy_pickles_after_use(backend, on_device):
    strategy = fit(Net, logger=False, **on_device()).trainer.strategy
    assert pickle.loads(pickle.dumps(strategy)).root_device.type == backend.device_type


def test_the_device_is_never_the_cpu(backend):
    with pytest.raises(L.pytorch.utilities.exceptions.MisconfigurationException, match=backend.single):
        trainer(accelerator=getattr(sparkgap, backend.accelerator)(), devices=1).fit(Net())


@pytest.mark.eager
def test_compile(backend, on_device, tolerance):
    if getattr(sparkgap, backend.accelerator).backend.is_lazy():
        with pytest.raises(L.pytorch.utilities.exceptions.MisconfigurationException, match="PT_HPU_LAZY_MODE=0"):
            on_device(compile=True)
        return
    run = fit(models.MLP, **on_device(compile=True))
    assert_same(run.observed(), fit(models.MLP, "cpu").observed(), tolerance)
    assert "training_step" not in vars(run.module)
