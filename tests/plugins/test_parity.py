"""Weights, buffers, optimizer state and logged values equal those of `accelerator="cpu"`, with replay on and off."""

import random

import lightning as L
import pytest
import torch
from harness import Counts, assert_same, fit, loader, matches_cpu, trainer
from lightning.pytorch import callbacks
from models import CNN, GAN, LSTM, MLP, Decoder, Transformer
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

pytestmark = pytest.mark.xla

both = pytest.mark.parametrize("replay", [True, False])


@both
@pytest.mark.parametrize(
    ("model", "replays"), [(MLP, 1), (CNN, 1), (Decoder, 1), (Transformer, 1), (LSTM, 1), (GAN, 0)]
)
def test_models(model, replays, replay):
    run = matches_cpu(model, replay, max_epochs=2, limit_train_batches=6, tolerance=5e-5)
    assert run.report.replayed_steps == 12 * replays * replay


@both
def test_early_stopping_and_plateau(replay):
    class Plateau(MLP):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            schedule = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "val_loss"}}

    def watchers():
        return [callbacks.EarlyStopping("val_loss", patience=2), callbacks.LearningRateMonitor()]

    run = matches_cpu(Plateau, replay, callbacks=watchers, max_epochs=20)
    assert run.trainer.current_epoch < 20 and run.trainer.optimizers[0].param_groups[0]["lr"] < 0.01


AVERAGERS = {
    "ema": lambda: callbacks.WeightAveraging(avg_fn=swa_utils.get_ema_avg_fn(0.8)),
    "ema on the host": lambda: callbacks.WeightAveraging(device="cpu", multi_avg_fn=swa_utils.get_ema_multi_avg_fn()),
    "mean": lambda: callbacks.WeightAveraging(use_buffers=False),
    "mean with buffers": callbacks.WeightAveraging,
    "swa": lambda: callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=1),
}


@both
@pytest.mark.parametrize("name", AVERAGERS)
def test_weight_averaging(name, replay):
    options = {"max_epochs": 3, "limit_train_batches": 4, "tolerance": 5e-5}
    run = matches_cpu(CNN, replay, callbacks=lambda: [AVERAGERS[name]()], **options)
    assert run.report.replayed_steps == (16 if name == "swa" else 12) * replay  # SWA adds an epoch for batch norm.


@both
def test_backbone_finetuning(replay):
    class Backboned(CNN):
        def __init__(self):
            super().__init__()
            self.backbone = self.net[:6]

        def configure_optimizers(self):
            return optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.05, momentum=0.9)

    run = matches_cpu(
        Backboned, replay, callbacks=lambda: [callbacks.BackboneFinetuning(1)], max_epochs=3, limit_train_batches=4
    )
    assert len(run.trainer.optimizers[0].param_groups) == 2 and run.report.replayed_steps == 12 * replay


@both
def test_fit_validate_fit_with_one_trainer(replay):
    def journey(mode):
        run = fit(Transformer, mode, limit_train_batches=3)
        results = run.trainer.validate(run.module, verbose=False)
        run.trainer.fit_loop.max_epochs = 2
        run.trainer.fit(run.module)
        assert run.module.net[2].weight is run.module.net[0].weight
        return results, run.observed()

    assert_same(journey(replay), journey("cpu"), 5e-5)


def test_the_learning_rate_finder():
    class Tunable(MLP):
        lr = 0.01

        def configure_optimizers(self):
            return optim.SGD(self.parameters(), lr=self.lr)

        def train_dataloader(self):
            return loader(shuffle=True)

    finder = lambda: [callbacks.LearningRateFinder(max_lr=0.3, num_training_steps=24, early_stop_threshold=None)]  # noqa: E731
    assert matches_cpu(Tunable, callbacks=finder, max_epochs=2).module.lr != 0.01


OPTIMIZERS = [
    lambda p: optim.SGD(p, lr=0.05),
    lambda p: optim.SGD(p, lr=0.05, momentum=0.8, nesterov=True, weight_decay=0.05, fused=True),
    lambda p: optim.Adam(p, lr=0.01, eps=1e-3, amsgrad=True, weight_decay=0.05, foreach=True),
    lambda p: optim.AdamW(p, lr=0.01, eps=1e-3, fused=True),
    lambda p: optim.RMSprop(p, lr=0.003, eps=1e-3, momentum=0.5),
    lambda p: optim.Adagrad(p, lr=0.03, eps=1e-3),
]
SCHEDULES = [
    lambda o: lr_scheduler.ConstantLR(o, 1),
    lambda o: lr_scheduler.StepLR(o, 2, 0.5),
    lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
    lambda o: lr_scheduler.LambdaLR(o, lambda step: min(1, step / 3)),
]
FLAGS = [
    {"accumulate_grad_batches": 2},
    {"gradient_clip_val": 0.3},
    {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"},
    {"val_check_interval": 2},
    {"max_steps": 7},
    {"num_sanity_val_steps": 0, "log_every_n_steps": 3},
]


@pytest.mark.parametrize("seed", range(10))
def test_any_model_optimizer_schedule_and_flags(seed):
    rng = random.Random(seed)
    optimizer_for, schedule_for = OPTIMIZERS[seed % len(OPTIMIZERS)], rng.choice(SCHEDULES)
    interval, extra_rows, shuffle = rng.choice(["step", "epoch"]), rng.choice([0, 5]), rng.random() < 0.5
    flags = {name: value for group in rng.sample(FLAGS, 2) for name, value in group.items()}

    class Drawn(rng.choice([MLP, MLP, CNN, Transformer])):
        def configure_optimizers(self):
            optimizer = optimizer_for(self.parameters())
            return [optimizer], [{"scheduler": schedule_for(optimizer), "interval": interval}]

        def train_dataloader(self):
            return loader(4, extra_rows=extra_rows, shuffle=shuffle)

    replay = seed % 5 > 0
    run = matches_cpu(Drawn, replay, seed=seed, max_epochs=2, tolerance=1e-4, **flags)
    assert run.steps[replay] == 0


class Dtypes(CNN):
    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.dtypes = (self.net[1].weight.dtype, logits.dtype)
        return nn.functional.cross_entropy(logits, batch[1])

    def configure_optimizers(self):
        return optim.SGD(self.parameters(), lr=0.05)


@both
def test_each_trainer_has_its_own_precision(replay):
    f32, bf16 = torch.float32, torch.bfloat16
    for precision, dtypes, tolerance in (
        ("bf16-true", (bf16, bf16), 2e-2),
        ("32-true", (f32, f32), 2e-5),
        ("bf16-mixed", (f32, bf16), 2e-2),
    ):
        run = matches_cpu(Dtypes, replay, tolerance, precision=precision, limit_train_batches=4)
        assert run.module.dtypes == dtypes and run.report.replayed_steps == 4 * replay


@both
def test_bf16_is_really_rounded_and_float32_is_not(replay):
    class Product(MLP):
        def training_step(self, batch, batch_idx):
            x = torch.full((1, 1), 1 + 2**-12, device=self.device)
            self.log("product", (x @ x).float().squeeze())
            self.log("third", (torch.ones((), dtype=torch.long, device=self.device) / 3).float())
            return self.loss(batch)

    for precision, product in (("bf16-mixed", 1), ("32-true", 1 + 2**-11), ("bf16-true", 1)):
        run = fit(Product, replay, precision=precision, limit_train_batches=1, limit_val_batches=0)
        assert run.trainer.callback_metrics["product"].item() == pytest.approx(product, abs=1e-6)
        assert (run.trainer.callback_metrics["third"].item() == 171 / 512) == (precision == "bf16-true")


@pytest.mark.parametrize(
    ("precision", "nearest"),
    [("16-true", "bf16-true"), ("16-mixed", "bf16-mixed"), ("64-true", "32-true"), (64, "32-true")],
)
def test_other_precisions_are_refused_with_the_nearest(precision, nearest):
    with pytest.raises(ValueError, match=f"precision='{precision}.*nearest is '{nearest}'"):
        trainer(precision=precision)


@both
def test_seeding_within_a_run_reaches_the_device(replay):
    class Reseeding(MLP):
        def on_train_batch_start(self, batch, batch_idx):
            L.seed_everything(batch_idx % 2, verbose=False)

        def training_step(self, batch, batch_idx):
            self.log("noise", torch.rand((), device=self.device))
            return self.loss(batch)

    rows = fit(Reseeding, replay, limit_train_batches=4, limit_val_batches=0).trainer.logger.rows
    first, second, third, fourth = (row["noise"] for row in rows)
    assert first == third != second == fourth


@both
def test_accumulating_more_batches_compiles_nothing_more(engine, replay):
    class Long(MLP):
        def train_dataloader(self):
            return loader(64)

    def compiles(count):
        before = Counts.now()["compiles"]
        fit(Long, replay, accumulate_grad_batches=count, limit_val_batches=0)
        return Counts.now()["compiles"] - before

    first = compiles(4)
    # The divisor is a constant of the replayed program. Only XLA keeps programs from one run to the next.
    assert compiles(32) <= (1 if engine.is_xla else first)
