import pickle

import lightning as L
import models
import pytest
import torch
import torchmetrics
from harness import Counts, Evaluated, Net, Operators, assert_same, fit, loader, trainer
from lightning.pytorch.callbacks import BasePredictionWriter, DeviceStatsMonitor, WeightAveraging
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from meshes import TENSOR_PARALLEL, Shares, matches_one_cpu, on_mesh, share, sized
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import sparkgap
import sparkgap.fabric

pytestmark = pytest.mark.xla
FSDP = {"sharding": "fsdp"}


@pytest.mark.parametrize(
    ("model", "options", "flags"),
    [
        (models.CNN, {}, {}),
        (models.Decoder, {}, {}),
        (models.MLP, {"split_batches": True}, {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}),
        (models.Transformer, FSDP, {"gradient_clip_val": 0.5}),
        (models.MLP, FSDP, {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5, "max_epochs": 2}),
        (models.MLP, {**TENSOR_PARALLEL, **FSDP}, {}),
        (models.Transformer, {"mesh": {"model": 4}, "rules": {"*.0.weight": ("model",), "linear1": ("model",)}}, {}),
    ],
)
def test_replayed_steps_have_the_result_of_one_cpu(model, options, flags):
    run = matches_one_cpu(model, {**options, "replay": "require"}, **flags)
    assert run.steps == (7 * flags.get("max_epochs", 1), 0)


def test_a_module_from_torch_compile_is_taken():
    fitter = trainer(strategy=sparkgap.XLAStrategy(), max_steps=2)
    fitter.fit(torch.compile(Net()))
    assert fitter.strategy.report().replayed_steps == 2


def test_attention_that_every_device_repeats_is_named(engine, caplog):
    caplog.set_level("INFO")
    on_mesh(models.Transformer, {}, rows=16, limit_val_batches=0)
    assert ("net.1.self_attn is an nn.MultiheadAttention" in caplog.text) == (engine.name == "torch_xla")


def test_experts_have_one_cpus_result_and_are_named(caplog):
    caplog.set_level("INFO")
    matches_one_cpu(models.Experts, {**FSDP, "replay": "require"}, rows=32, limit_val_batches=0)
    assert "net.model.layers.0.mlp.experts is a mixture of experts" in caplog.text


def test_masks_and_reads_cover_the_whole_batch():
    class Masked(models.MLP):
        def loss(self, batch):
            chosen = batch[0][:, 0] > 0
            loss = F.cross_entropy(self.net[1:](self.net[0](batch[0])[chosen]), batch[1][chosen])
            self.seen.append([chosen.sum().item() / len(chosen), batch[1][batch[0][:, 0].argmax()].item()])
            return loss

    matches_one_cpu(Masked, {**FSDP, "replay": "require"}, rows=64, limit_val_batches=0)


def test_a_piece_on_the_host_takes_split_weights(monkeypatch):
    class Masked(models.MLP):
        def loss(self, batch):
            chosen = batch[0][:, 0] > 0
            return F.cross_entropy(self.net[1:](self.net[0](batch[0])[chosen].cumsum(0)), batch[1][chosen])

    monkeypatch.setattr("sparkgap.replay.pieces.piece.MAX_VARIANTS", 1)
    run = matches_one_cpu(Masked, FSDP, rows=64, limit_val_batches=0)
    assert any("is computed on the host" in each.reason for each in run.report.fallbacks)


def test_clipping_after_accumulation_is_not_traced():
    operators = Operators(from_batch=3)
    on_mesh(models.MLP, FSDP, callbacks=lambda: [operators], accumulate_grad_batches=3, gradient_clip_val=0.5)
    assert not operators.names & {"linalg_vector_norm", "_foreach_norm"}


@pytest.mark.parametrize(("model", "options"), [(models.MLP, {"replay": False}), (models.GAN, {})])
def test_traced_steps_and_pieces_have_it_too(model, options):
    flags = {"limit_val_batches": 0} if model is models.GAN else {}
    run = matches_one_cpu(model, {**FSDP, **options}, rows=99, **flags)
    assert (run.steps, run.report.pieced_steps) == ((0, 7), 0 if options else 7)


def test_bf16_mixed():
    run = on_mesh(models.MLP, FSDP, precision="bf16-mixed")
    expected = fit(sized(models.MLP, 16, 102), "cpu", precision="bf16-mixed")
    assert_same(run.module.state_dict(), expected.module.state_dict(), 0.02)
    assert run.steps == (7, 0)


class RMSprop(Net):
    def configure_optimizers(self):
        return torch.optim.RMSprop(self.parameters(), eps=1e-3)


class OwnUpdate(Net):
    def configure_optimizers(self):
        class Own(torch.optim.RMSprop):
            def step(self, closure):
                return super().step(closure)

        return Own(self.parameters(), eps=1e-3)


class Branching(Net):
    def loss(self, batch):
        hidden = self.net[:2](batch[0])
        return F.cross_entropy(self.net[2](hidden), batch[1]) * (1 if hidden.max() > 0 else 2)


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        (Net, {}, (1, 1, 1, 0.25)),
        (Net, FSDP, (0.25, 0.25, 0.25, 0.25)),
        (Net, {**FSDP, "replay": False}, (0.25, 0.25, 0.25, 0.25)),
        (RMSprop, FSDP, (0.25, 0.25, 0.25, 0.25)),
        (OwnUpdate, FSDP, (0.25, 0.25, 0.25, 0.25)),
        (Branching, FSDP, (0.25, 0.25, 0.25, 0.25)),
        (Net, TENSOR_PARALLEL, (0.5, 0.5, 0.5, 0.5)),
        (Net, {**TENSOR_PARALLEL, **FSDP}, (0.25, 0.25, 0.25, 0.5)),
    ],
)
def test_shardings_are_stable_and_a_step_is_one_program(model, options, expected):
    shares, counts = Shares(), Counts()
    on_mesh(model, options, rows=96, callbacks=lambda: [shares, counts], limit_val_batches=0)
    assert shares.seen == [expected] * 6
    assert counts.per_step("compiles")[2:] == [0, 0, 0]


def test_what_hooks_do_to_layouts_changes_no_result():
    class Meddling(Evaluated):
        def __init__(self):
            super().__init__()
            self.register_buffer("carried", torch.zeros(16, 4))

        def loss(self, batch):
            logits = self.net(batch[0])
            if len(logits) == 16 and self.training:
                logits = logits + self.carried
                self.carried = logits.detach().tanh()
            return F.cross_entropy(logits, batch[1])

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 2:
                self.net[0].weight.data = (self.net[0].weight.detach().cpu() * 0.5).to(self.device)
            if batch_idx == 4:
                self.carried = self.carried.cpu().flip(0).to(self.device)

    assert matches_one_cpu(Meddling, FSDP).steps == (7, 0)


def test_a_view_that_the_step_reads_is_not_frozen():
    class Viewing(Net):
        def training_step(self, batch, batch_idx):
            grad = self.net[2].bias.grad  # It is a view of all small gradients.
            return self.loss(batch) * (1 if grad is None else 1 + 10 * grad.abs().sum())

    assert matches_one_cpu(Viewing, FSDP, limit_val_batches=0).steps == (7, 0)


@pytest.mark.parametrize(("replay", "device"), [(True, "cpu"), (True, None), (False, None)])
def test_weights_that_are_swapped_with_an_average_keep_their_layout(replay, device):
    def callbacks():
        return [WeightAveraging(device, avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.8))]

    matches_one_cpu(models.MLP, {**FSDP, "replay": replay}, rows=32, callbacks=callbacks, max_epochs=3)
    shares = Shares()
    on_mesh(models.MLP, {**FSDP, "replay": replay}, rows=32, callbacks=lambda: [*callbacks(), shares], max_epochs=2)
    assert shares.seen == [(0.25,) * 4] * 4


def test_metrics_and_predictions_cover_each_sample_once(caplog):
    class Measured(Evaluated):
        def __init__(self):
            super().__init__()
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=4)

        def validation_step(self, batch, batch_idx):
            self.accuracy(self.net(batch[0]), batch[1])
            self.log("accuracy", self.accuracy)
            self.log("rows", float(len(batch[0])), reduce_fx="sum", sync_dist=True)

    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, batch_indices, *_):
            written.extend(zip(batch_indices, prediction.cpu(), strict=True))

    caplog.set_level("INFO")
    run, written = matches_one_cpu(Measured, FSDP), []
    assert run.trainer.callback_metrics["rows"] == 21
    assert {record.message for record in caplog.records if "global batch" in record.message} == {
        "sparkgap: the global batch is 16 samples, which is 4 x 4, over 4 device(s)"
    }
    predictions = trainer(strategy=sparkgap.XLAStrategy(), callbacks=[Writer()]).predict(run.module)
    expected = run.module.net(run.module.val_dataloader().dataset[:][0])
    assert_same(torch.cat(predictions), expected, 1e-5)
    assert_same(written, list(enumerate(expected)), 1e-5)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(loader(0, 1, 37).dataset)


@pytest.mark.parametrize(
    "batches",
    [lambda size: DataLoader(Stream(), size), lambda size: iter(list(DataLoader(Stream(), size)))],
    ids=["iterable data set", "ready batches"],
)
def test_loaders_without_indices(batches):
    def weights(size, **options):
        L.seed_everything(0)
        module = models.MLP()
        trainer(limit_val_batches=0, **options).fit(module, batches(size))
        return module.state_dict()

    assert_same(weights(4, strategy=sparkgap.XLAStrategy()), weights(16, accelerator="cpu"), 5e-5)


def test_weights_from_configure_model_and_hooked_batches_go_to_their_shards():
    class Late(Net):
        def __init__(self):
            L.LightningModule.__init__(self)
            self.seen = []

        def configure_model(self):
            self.net = self.build()
            assert self.net[0].weight.is_cpu

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return [tensor.to(device) for tensor in batch]

    shares = Shares()
    on_mesh(Late, FSDP, rows=32, callbacks=lambda: [shares], limit_val_batches=0)
    assert shares.seen == [(0.25,) * 4] * 2


def test_twice_in_a_row_with_stats(engine):
    run = on_mesh(models.Transformer, FSDP, rows=16, callbacks=lambda: [DeviceStatsMonitor()], limit_val_batches=0)
    assert any("avg. peak memory (MB)" in key for row in run.trainer.logger.rows for key in row)
    strategy = run.trainer.strategy
    trainer(strategy=strategy, limit_val_batches=0).fit(run.module)
    assert run.module.net[0].weight is run.module.net[2].weight and strategy.report().replayed_steps == 2
    assert pickle.loads(pickle.dumps(sparkgap.XLAStrategy(**TENSOR_PARALLEL))).mesh == TENSOR_PARALLEL["mesh"]
    if engine.name == "torch_xla":
        with pytest.raises(RuntimeError, match=r"SPMD mode.*XLAStrategy\(split_batches=True\)"):
            sparkgap.SingleDeviceXLAStrategy()
    else:
        assert fit(Net, limit_train_batches=2).steps == (2, 0)


@pytest.mark.parametrize("replayed", [False, True])
def test_fabric(replayed):
    def loop(fabric, size):
        fabric.launch()
        L.seed_everything(0)
        net = Net().net
        net, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters(), eps=1e-3))

        def step(x, y):
            optimizer.zero_grad()
            fabric.backward(F.cross_entropy(net(x), y))
            optimizer.step()

        step, state = sparkgap.fabric.replay(step) if replayed else step, {"net": net, "optimizer": optimizer}
        for _ in range(2):
            for x, y in fabric.setup_dataloaders(loader(0, size, 40)):
                step(x, y)
            fabric.save("loop.ckpt", state)
            fabric.load("loop.ckpt", state)
        if size == 4:
            weight = next(net.parameters())
            fabric.save("loop.ckpt", state)
            assert share(x) == share(weight) == share(optimizer.state[weight]["exp_avg"]) == 0.25
            assert fabric.strategy.report().replayed_steps == 6 * replayed
        fabric.strategy.teardown()
        return torch.load("loop.ckpt", weights_only=True)["net"]

    expected = loop(L.Fabric(accelerator="cpu"), 16)
    assert_same(loop(L.Fabric(strategy=sparkgap.fabric.XLAStrategy("fsdp")), 4), expected, 5e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sharding": "zero"}, "sharding='zero' is not valid"),
        ({"mesh": {"data": 3}}, "has 3 places, but there are 4 devices"),
        ({"mesh": {"data": 0}}, "mesh=.* is not valid"),
        ({"mesh": {"model": 4}, "sharding": "fsdp"}, "lacks"),
        ({**TENSOR_PARALLEL, "rules": {"head.*": ("model",)}}, r"'head\.\*' matches no parameter.*net\.0\.weight"),
        ({**TENSOR_PARALLEL, "rules": {"net.0": ("model", None)}}, r"matches net\.0\.bias, whose shape is \(32,\)"),
        ({**TENSOR_PARALLEL, "rules": {"net.0": ("tensor",)}}, "The mesh has the axes"),
        ({**TENSOR_PARALLEL, "rules": {"net.0": "model"}}, "Give a tuple"),
        ({"state_dict_type": "local"}, "Pass 'full' or 'sharded'"),
    ],
)
def test_a_bad_layout_is_refused_before_training(options, message):
    with pytest.raises(ValueError, match=message):
        on_mesh(
            Net,
            options,
            limit_val_batches=0,
            callbacks=lambda: [L.pytorch.callbacks.LambdaCallback(on_train_start=pytest.fail)],
        )


def test_a_launch_that_the_runtime_does_not_share_is_refused(monkeypatch):
    with pytest.raises(MisconfigurationException, match="drives all 4 XLA devices"):
        trainer(strategy=sparkgap.XLAStrategy(), devices=1)
    with pytest.raises(RuntimeError, match="num_nodes=2 says that there are 2 processes, but XLA's runtime has 1"):
        trainer(strategy=sparkgap.XLAStrategy(), num_nodes=2).fit(Net())
    data = loader().dataset
    with pytest.raises(ValueError, match=r"num_replicas=8.*Remove the sampler"):
        trainer(strategy=sparkgap.XLAStrategy()).fit(Net(), DataLoader(data, sampler=DistributedSampler(data, 8, 0)))
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="WORLD_SIZE=2 says"):
        trainer(strategy=sparkgap.XLAStrategy()).fit(Net())


def test_dropout_differs_between_steps_and_between_devices():
    class Dropping(Net):
        def loss(self, batch):
            mask = F.dropout(torch.ones_like(batch[0]), 0.5)
            self.seen.append(mask)
            return super().loss((batch[0] * mask, batch[1]))

    run = on_mesh(Dropping, {"replay": "require"}, rows=64, limit_val_batches=0)
    shards = [tuple(shard.flatten().tolist()) for mask in run.module.seen for shard in mask.cpu().chunk(4)]
    assert len(set(shards)) == 16
