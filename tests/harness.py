"""Train one module on the CPU and on XLA, and compare everything that a user could see."""

import inspect
import os
import subprocess
import sys
import textwrap
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import engine_kits
import lightning as L
import torch
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import sparkgap
import sparkgap.fabric
from sparkgap.report.record import Report

QUIET = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}


def loader(batches=12, size=8, extra_rows=0, **options):
    generator = torch.Generator().manual_seed(batches)
    rows = batches * size + extra_rows
    data = TensorDataset(torch.randn(rows, 16, generator=generator), torch.randint(4, (rows,), generator=generator))
    return DataLoader(data, batch_size=size, **options)


class Net(L.LightningModule):
    """A 16-32-4 MLP. Whatever a test appends to `seen` is compared along with the weights."""

    def __init__(self):
        super().__init__()
        self.net = self.build()
        self.seen = []

    def build(self):
        return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))

    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)

    def train_dataloader(self):
        return loader()


class Evaluated(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0])

    def val_dataloader(self):
        return loader(3)

    test_dataloader = predict_dataloader = val_dataloader


class History(Logger):
    name, version = "history", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append({"step": step, **metrics})

    def log_hyperparams(self, params):
        pass


def on_device(package, **options):
    """The arguments of a Trainer or Fabric for one device of the engine under test."""
    (kit,) = engine_kits.installed() or [engine_kits.OnXLA()]
    return {
        "strategy": kit.strategy(package, **options),
        **({} if kit.is_xla else {"devices": 1}),
    }


def trainer(replay=True, **flags):
    """A quiet Trainer for one epoch. `replay="cpu"` gives the reference."""
    if "strategy" not in flags and "accelerator" not in flags:
        flags |= {"accelerator": "cpu"} if replay == "cpu" else on_device(sparkgap, replay=replay) | flags
    return L.Trainer(**{**QUIET, "max_epochs": 1, "logger": History(), "log_every_n_steps": 1, **flags})


@dataclass
class Run:
    module: L.LightningModule
    trainer: L.Trainer
    warnings: list[str]

    @property
    def report(self):
        strategy = self.trainer.strategy
        return strategy.report() if strategy.replay or strategy.accelerator.backend.always_compiles else Report()

    @property
    def steps(self):
        """How many training batches were replayed whole, and how many were not."""
        return self.report.replayed_steps, self.report.pieced_steps + self.report.traced_steps

    def observed(self):
        return {
            "weights": self.module.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.trainer.optimizers],
            "logged": getattr(self.trainer.logger, "rows", None),
            "metrics": dict(self.trainer.callback_metrics),
            "seen": self.module.seen,
            "steps": self.trainer.global_step,
        }


def fit(make, replay=True, callbacks=list, ckpt_path=None, seed=0, **flags):
    """`make` and `callbacks` are factories, so that each run has its own."""
    L.seed_everything(seed, verbose=False)
    module, fitter = make(), trainer(replay, callbacks=callbacks(), **flags)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fitter.fit(module, ckpt_path=ckpt_path)
    ours = [str(warning.message) for warning in caught if f"sparkgap{os.sep}" in warning.filename]
    return Run(module, fitter, ours)


def matches_cpu(make, replay=True, tolerance=2e-5, **options):
    """Fit on XLA and on the CPU, assert that the results agree, and return the XLA run."""
    expected, run = fit(make, "cpu", **options), fit(make, replay, **options)
    assert_same(run.observed(), expected.observed(), tolerance)
    return run


@contextmanager
def device_fabric():
    fabric = L.Fabric(**on_device(sparkgap.fabric))
    try:
        yield fabric
    finally:
        fabric.strategy.teardown()


def fabric_matches_cpu(train):
    """`train` takes a Fabric, and returns what to compare."""
    with device_fabric() as fabric:
        found = train(fabric)
    assert_same(found, train(L.Fabric(accelerator="cpu")), 2e-5)


def assert_same(actual, expected, tolerance=0.0, path="result"):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_same(actual[key], expected[key], tolerance, f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, tolerance, f"{path}[{index}]")
    elif isinstance(expected, torch.Tensor | float):
        assert isinstance(actual, torch.Tensor) == isinstance(expected, torch.Tensor), path
        torch.testing.assert_close(
            actual.detach().cpu() if isinstance(actual, torch.Tensor) else actual,
            expected.detach().cpu() if isinstance(expected, torch.Tensor) else expected,
            rtol=10 * tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=lambda text: f"{path}: {text}",
        )
    else:
        assert actual == expected, path


def marked_line(code):
    """The `path:line` of the line in a class or function that ends with `# here`."""
    lines, start = inspect.getsourcelines(code)
    (offset,) = [offset for offset, line in enumerate(lines) if line.rstrip().endswith("# here")]
    return f"{inspect.getsourcefile(code)}:{start + offset}"


class Counts(L.Callback):
    """Counts compiles, executions and transfers in each training batch, as the engine's library reports them."""

    METRICS = ("compiles", "executions", "uploads", "downloads")

    def __init__(self):
        self.marks = []

    @staticmethod
    def now():
        return engine_kits.installed()[0].counts()

    def on_train_batch_start(self, *_):
        self.marks.append(self.now())

    def per_step(self, name):
        return [after[name] - before[name] for before, after in zip(self.marks, self.marks[1:], strict=False)]


class Operators(L.Callback):
    """The names of the operators that torch runs from one batch on."""

    def __init__(self, from_batch):
        self.from_batch = from_batch

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == self.from_batch:
            self.profile = torch.autograd.profiler.profile().__enter__()

    def on_train_end(self, *_):
        self.profile.__exit__(None, None, None)
        self.names = {event.name.removeprefix("aten::") for event in self.profile.function_events}


class InPieces(L.Callback):
    """A hook between forward and backward keeps any step from being replayed whole."""

    def on_before_backward(self, *_):
        pass


def child_environment(**changes):
    """This process's environment, with the test helpers importable. None removes a variable."""
    folders = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    merged = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders)), **changes}
    return {name: value for name, value in merged.items() if value is not None}


def python(*arguments, check=True, cwd=None, **environment):
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=child_environment(**environment),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def in_new_process(code, **options):
    """For what a process can do only once, such as starting the runtime."""
    return python("-c", textwrap.dedent(code), **options)
