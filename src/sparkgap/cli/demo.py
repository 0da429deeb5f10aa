"""`sparkgap demo`: a small CNN on the handwritten digits that come with scikit-learn."""

import argparse
import statistics
import time
from itertools import pairwise
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import sparkgap
from sparkgap.cli import CommandError, output

EPOCHS, TRACED_EPOCHS = 12, 3
BATCH_SIZE = 64


class Digits(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            *_convolution(1, 16, stride=1),
            *_convolution(16, 32, stride=2),
            nn.Flatten(),
            nn.Dropout(0.2),
            nn.Linear(32 * 4 * 4, 10),
        )
        self.times: list[float] = []

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        loss = F.cross_entropy(self.net(images), labels, label_smoothing=0.1)
        self.log("loss", loss, prog_bar=True)
        return loss

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())

    def test_step(self, batch: list[Tensor]) -> None:
        images, labels = batch
        self.log("accuracy", (self.net(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters())
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.01, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def milliseconds_per_step(self) -> float:
        """The median, which leaves out the steps that compile."""
        return 1000 * statistics.median(end - start for start, end in pairwise(self.times))


def main(_: argparse.Namespace) -> int:
    training, held_out = _load_digits()
    output.quieten_lightning()
    try:
        accelerator = sparkgap.TPUAccelerator() if sparkgap.TPUAccelerator.is_available() else sparkgap.XLAAccelerator()
        replaying, tracing = (
            sparkgap.SingleDeviceXLAStrategy(accelerator=accelerator, replay=replay) for replay in (True, False)
        )
    except (ImportError, RuntimeError) as error:
        raise CommandError(str(error)) from error

    print(f"Training on {len(training)} handwritten digits, with the step replayed", flush=True)
    replayed, trainer = _fit(replaying, training, EPOCHS)
    (results,) = trainer.test(replayed, DataLoader(held_out, batch_size=len(held_out)), verbose=False)
    print("For comparison, a few epochs with every step traced", flush=True)
    traced = _fit(tracing, training, TRACED_EPOCHS)[0]

    fast, slow = replayed.milliseconds_per_step(), traced.milliseconds_per_step()
    kind = accelerator.backend.kind()
    print()
    print(f"Accuracy        {results['accuracy']:.1%} on {len(held_out)} held-out digits")
    print(f"Device          {replaying.root_device} (XLA's {kind} backend)")
    print(f"With replay     {fast:.1f} ms per step ({slow / fast:.1f}x as fast)")
    print(f"Without replay  {slow:.1f} ms per step")
    return 0


def _fit(strategy: sparkgap.SingleDeviceXLAStrategy, data: TensorDataset, epochs: int) -> tuple[Digits, L.Trainer]:
    L.seed_everything(0, verbose=False)
    module = Digits()
    trainer = L.Trainer(
        strategy=strategy, max_epochs=epochs, logger=False, enable_checkpointing=False, enable_model_summary=False
    )
    trainer.fit(module, DataLoader(data, batch_size=BATCH_SIZE, shuffle=True, drop_last=True))
    return module, trainer


def _load_digits() -> tuple[TensorDataset, TensorDataset]:
    try:
        from sklearn.datasets import load_digits
        from sklearn.model_selection import train_test_split
    except ImportError as error:
        raise CommandError(f"the digits come with scikit-learn ({error}). Install sparkgap's `demo` extra.") from error
    digits = load_digits()
    images, labels = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16, torch.tensor(digits.target)
    training, held_out = train_test_split(range(len(labels)), test_size=0.2, stratify=digits.target, random_state=0)
    return TensorDataset(images[training], labels[training]), TensorDataset(images[held_out], labels[held_out])


def _convolution(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
