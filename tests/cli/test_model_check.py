"""`sparkgap doctor train.py:build`."""

import re
import sys
import textwrap
from pathlib import Path

import pytest

from sparkgap.cli import main

pytestmark = [pytest.mark.xla, pytest.mark.filterwarnings("ignore::UserWarning:pytorch_lightning")]

SCRIPT = """
import random
import numpy as np
import {package} as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

class Model(L.LightningModule):
    def __init__(self, *middle):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 8), *middle, nn.Linear(8, 2))
    def training_step(self, batch):
        loss = self.net(batch).square().mean()
        self.log("loss", loss)
        return loss
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)

def batch():
    return torch.randn(16, 8)
"""


@pytest.fixture
def doctor(monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr("sparkgap.cli.output.quieten_lightning", lambda: None)

    def run(code, arguments=("train.py:build", "--steps", "3"), package="lightning"):
        Path("train.py").write_text(SCRIPT.format(package=package) + textwrap.dedent(code))
        status, captured = main(["doctor", *arguments]), capsys.readouterr()
        return status, captured.out + captured.err

    return run


def gap(text):
    return float(re.search(r"largest gap +(\S+)", text)[1])


@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_a_model_agrees_and_nothing_is_written(doctor, package):
    """Adam makes full steps of the rounding in the gradient of a bias before a batch norm."""
    code = """
        class Saving(Model):
            def configure_callbacks(self):
                return getattr(L, "pytorch", L).callbacks.ModelCheckpoint("here", every_n_train_steps=1)

        class Data(L.LightningDataModule):
            def setup(self, stage):
                self.rows = torch.tensor(np.random.default_rng().normal(size=(32, 8))).float()
            def train_dataloader(self):
                return DataLoader(self.rows, 16, shuffle=True)

        def build():
            return Saving(nn.BatchNorm1d(8), nn.Tanh()), Data()
    """
    status, text = doctor(code, ["train.py:build"], package)
    assert status == 0 and text.endswith("The device agrees with the CPU.\n"), text
    assert 0 < gap(text) < 1e-2 and "replayed steps  5 training" in text and "random draws" not in text
    assert re.search(r"time per step +[\d.]+ ms on the device, [\d.]+ ms on the CPU", text)
    assert [path.name for path in Path().iterdir()] == ["train.py"]


def test_dropout_is_matched_within_a_replayed_step(doctor, monkeypatch):
    from sparkgap.comparison.verdict import Comparison

    def fit(self, *args, **kwargs):
        stock(self, *args, **kwargs)
        reports.append(self._report)

    stock, reports = Comparison._fit, []
    monkeypatch.setattr(Comparison, "_fit", fit)
    code = """
        class Noisy(Model):
            def on_train_batch_start(self, batch, index):
                batch.mul_(random.random() + np.random.rand())
            def training_step(self, batch):
                return super().training_step(batch + torch.randn_like(batch) + torch.rand(8).to(batch.device))

        def build():
            return Noisy(nn.TransformerEncoderLayer(8, 2, 8, dropout=0.3)), DataLoader(torch.randn(12, 5, 8), 4)
    """
    status, text = doctor(code)
    assert status == 0 and "the same on both sides" in text and gap(text) < 1e-3, text
    assert [report.replayed_steps for report in reports[1::2]] == [3, 3]


@pytest.mark.filterwarnings("ignore:.*manual optimization")
@pytest.mark.parametrize("rate", ["0.01", "0.01 if self.device.type == 'cpu' else 0.02"])
def test_manual_optimization(doctor, rate):
    code = f"""
        class Manual(Model):
            def training_step(self, batch):
                self.optimizers().param_groups[0]["lr"] = {rate}
                self.manual_backward(self.net(batch).square().mean())
                self.optimizers().step()
                self.optimizers().zero_grad()

        def build():
            model = Manual(nn.BatchNorm1d(8), nn.Dropout())
            model.automatic_optimization = False
            return model, batch()
    """
    status, text = doctor(code, ["train.py:build", "--steps", "2"])
    assert status == (rate != "0.01"), text
    assert rate == "0.01" or ("the change of net.0.weight at step 1" in text and "arises outside them" in text)


@pytest.mark.parametrize(
    ("result", "found"),
    [
        ("x + 0.5", "net.2 (Faulty): its output"),
        ("2 * x - x.detach()", "net.2 (Faulty): the gradient that it passes back"),
        ("x + 0.5 * torch.compiler.is_compiling()", "the fault lies in replay"),
        ("x.no_such_method()", "the device raises AttributeError"),
    ],
)
def test_a_mismatch_is_traced_to_its_module(doctor, result, found):
    code = f"""
        class Faulty(nn.Module):
            def forward(self, x):
                return x if x.device.type == "cpu" else {result}

        def build():
            return Model(nn.Dropout(0.1), Faulty(), nn.Tanh()), batch()
    """
    status, text = doctor(code, ["train.py:build", "--steps", "1"])
    assert status == 1 and "FAILED" in text and found in text, text


@pytest.mark.filterwarnings("ignore:.*is traced, not replayed")
@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("first = torch.rand(())\n                while torch.rand(()) == first: pass", "calls aten::rand without end"),
        ("x = x * torch.nan", "the loss is nan at step 1, on the CPU too"),
    ],
)
def test_no_verdict_is_better_than_a_false_one(doctor, monkeypatch, body, reason):
    monkeypatch.setattr("sparkgap.comparison.draws.MAX_DRAWS", 100)
    code = f"""
        class Odd(nn.Module):
            def forward(self, x):
                {body}
                return x

        def build():
            return Model(Odd()), batch()
    """
    status, text = doctor(code, ["train.py:build", "--steps", "1"])
    assert status == 2 and "UNDECIDED" in text and reason in text and "FAILED" not in text, text


@pytest.mark.engine("jax")
def test_a_draw_that_cannot_be_matched_is_no_mismatch(doctor):
    """torch_xla leaves this operator to the host, so there the draws agree."""
    code = """
        class Cauchy(nn.Module):
            def forward(self, x):
                return x * torch.empty_like(x).cauchy_().tanh()

        def build():
            return Model(Cauchy()), batch()
    """
    status, text = doctor(code, ["train.py:build", "--steps", "1"])
    assert status == 2 and "UNDECIDED: the random draws could not be matched" in text and "net.1 (Cauchy)" in text, text


@pytest.mark.parametrize(
    ("returned", "arguments", "message"),
    [
        ("0", ["train.py"], "'train.py' does not name a function in a Python file. Write it like train.py:build"),
        ("0", ["train.py:make"], "has no function 'make'"),
        ("0", ["train.py:build", "--steps", "0"], "--steps 0 is too few. Pass 1 or more"),
        ("0", ["--steps", "2"], "--steps 2 needs a module"),
        ("Model()", None, "build() returned a Model. Return the module and a batch"),
        ("{}['own']", None, "failed with KeyError('own')"),
        ("nn.ReLU(), batch()", None, "The doctor needs a LightningModule, and got a ReLU"),
        ("Model(), None", None, "and got None"),
        ("Model(), DataLoader([])", None, "gives no batch"),
        ("Model(), torch.ones(2, 3)", None, "Model does not train on the CPU"),
        ("Model().to('meta'), batch()", None, "'net.0.weight' is on the meta device"),
        ("ONE, batch()", None, "'net.0.weight' has other values at each call"),
    ],
)
def test_bad_input_exits_with_2(doctor, returned, arguments, message):
    status, text = doctor(f"ONE = Model()\ndef build():\n    return {returned}", arguments or ["train.py:build"])
    assert status == 2 and message in text, text
