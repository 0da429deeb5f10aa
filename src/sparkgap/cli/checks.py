"""The comparisons behind `sparkgap doctor`. As a program, it makes the one on all devices of the host."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from sparkgap.cli import output
from sparkgap.cluster import libtpu
from sparkgap.plugins.accelerator import class_of
from sparkgap.plugins.trainer.choices import CHOICES
from sparkgap.plugins.trainer.xla import XLAStrategy

_MESH_SECONDS = 600
_REPEATED = torch.tensor([[0, 0, 2, 2], [3, 1, 3, 3]])
_OPERATORS: dict[str, list[Callable[[Tensor, Tensor], Tensor]]] = {
    "gather": [lambda x, index: x.gather(1, index), lambda x, index: x[index % 2], lambda x, index: x[:, index[0]]],
    "scatter at repeated indices": [
        lambda x, index: x.scatter(1, index, 1.5),  # Which of several values stays is undefined, so these are equal.
        lambda x, index: x.scatter_add(1, index, x.cos()),
        lambda x, index: x.scatter_reduce(1, index, x.cos() - 2, "amax"),
        lambda x, index: x.scatter_reduce(1, index, x.cos() + 2, "amin"),
    ],
    "resizing": [
        lambda x, _: F.interpolate(x[None, None], scale_factor=2.5, mode="nearest"),
        lambda x, _: F.interpolate(x[None, None], size=(5, 3), mode="bilinear"),
        lambda x, _: F.interpolate(x[None, None], size=(3, 9), mode="bilinear", align_corners=True),
    ],
}
"""A TPU has other kernels for these than XLA's CPU backend."""


class Result(NamedTuple):
    name: str
    passed: bool
    detail: str


class Probe(L.LightningModule):
    """A convolution with batch norm, attention, layer norm, and an embedding that is tied to the head."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.tokens = nn.Embedding(12, 16)
        self.mixer = nn.Sequential(nn.Conv1d(16, 16, 3, padding=1, bias=False), nn.BatchNorm1d(16), nn.GELU())
        self.norm = nn.Sequential(nn.LayerNorm(16), nn.Dropout(dropout))
        self.head = nn.Linear(16, 12, bias=False)
        self.head.weight = self.tokens.weight

    def training_step(self, batch: list[Tensor]) -> Tensor:
        x = self.mixer(self.tokens(batch[0]).transpose(1, 2)).transpose(1, 2)
        x = x + F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1).float(), batch[0].roll(1, 1).flatten())

    def configure_optimizers(self) -> Any:
        # A large eps keeps rounding in a gradient near zero from deciding the direction of an update.
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.03, eps=1e-2)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]

    def train_dataloader(self) -> DataLoader[Any]:
        text = torch.randint(12, (32, 8), generator=torch.Generator().manual_seed(0))
        return DataLoader(TensorDataset(text), batch_size=8, shuffle=True)


def run_all(accelerator: str) -> Iterator[Result]:
    backend = class_of(accelerator).backend
    ways: dict[str, dict[str, Any]] = {"replayed": {"replay": "require"}, "traced": {"replay": False}}
    if not backend.always_compiles:
        ways = {"lazy": {}} if backend.is_lazy() else {"eager": {}, "compiled": {"compile": True}}
    torch.set_float32_matmul_precision("highest")
    strategies = {way: partial(CHOICES.single, class_of(accelerator)(), **ways[way]) for way in ways}
    usual = next(iter(ways))
    checks: list[tuple[str, Callable[[], float], float]] = [
        *((f"32-true, {way}", partial(_against_cpu, strategies[way], "32-true"), 1e-2) for way in ways),
        (f"bf16-mixed, {usual}", partial(_against_cpu, strategies[usual], "bf16-mixed"), 0.25),
        ("resume, against an unbroken run", partial(_resumed_against_unbroken, strategies[usual]), 1e-4),
        *((name, partial(_operators_against_cpu, backend, cases), 1e-4) for name, cases in _OPERATORS.items()),
    ]
    for check in checks:
        yield _judged(*check)


def on_all_devices(count: int, chips: int) -> Result:
    """A process that has used one XLA device cannot use all, and holds its chip. So call this first."""
    return _judged(f"fsdp, on {count} devices", partial(_in_subprocess, libtpu.alone(chips)), 1e-2)


def _judged(name: str, check: Callable[[], float], limit: float) -> Result:
    try:
        difference = check()
    except Exception as error:
        return Result(name, False, f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")
    return Result(name, difference <= limit, f"relative error {difference:.1e}, limit {limit:g}")


def _in_subprocess(variables: dict[str, str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder) / "difference.json"
        command, environment = [sys.executable, "-m", __name__, str(answer)], {**os.environ, **variables}
        child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_MESH_SECONDS)
        if child.returncode:
            errors = [line for line in child.stderr.splitlines() if "Error" in line or "Exception" in line]
            raise RuntimeError(f"exit code {child.returncode}. {errors[-1] if errors else child.stderr[-200:]}")
        return float(json.loads(answer.read_text()))


def _sharded_against_cpu() -> float:
    torch.set_float32_matmul_precision("highest")
    strategy = XLAStrategy("fsdp", split_batches=True, replay="require")
    return _difference(_fit(accelerator="cpu"), _fit(strategy=strategy, devices="auto"))


def _operators_against_cpu(backend: Any, cases: list[Callable[[Tensor, Tensor], Tensor]]) -> float:
    """The largest error in a result or its gradient, as a share of its norm."""

    def results(x: Tensor, index: Tensor) -> list[Tensor]:
        values = [case(x.requires_grad_(), index) for case in cases]
        grads = [torch.autograd.grad(value.square().sum(), x)[0] for value in values]
        return [tensor.detach().cpu() for tensor in (*values, *grads)]

    inputs = [torch.linspace(-4, 5, 8).view(2, 4), _REPEATED]
    device = backend.start()
    with device.activated():
        pairs = zip(results(*device.upload(inputs)), results(*inputs), strict=True)
    return torch.stack([(expected - actual).norm() / expected.norm() for actual, expected in pairs]).max().item()


def _against_cpu(strategy: Callable[[], Any], precision: str) -> float:
    on_cpu = _fit(accelerator="cpu", precision=precision)
    return _difference(on_cpu, _fit(strategy=strategy(), precision=precision))


def _resumed_against_unbroken(strategy: Callable[[], Any]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "first.ckpt"
        _fit(0.2, strategy=strategy(), epochs=1).save_checkpoint(path)
        resumed = _fit(0.2, strategy=strategy(), resume_from=path)
    return _difference(resumed, _fit(0.2, strategy=strategy()))


def _fit(dropout: float = 0.0, epochs: int = 2, resume_from: Path | None = None, **options: Any) -> L.Trainer:
    L.seed_everything(0, verbose=False)
    trainer = L.Trainer(max_epochs=epochs, barebones=True, **{"devices": 1, **options})
    trainer.fit(Probe(dropout), ckpt_path=resume_from)
    return trainer


def _difference(expected: L.Trainer, actual: L.Trainer) -> float:
    """The largest error in a weight or buffer, as a share of how far training moved that tensor. NaN if any is."""
    L.seed_everything(0, verbose=False)
    states = (module.state_dict().values() for module in (Probe(0), expected.lightning_module, actual.lightning_module))
    errors = [
        (end - other).float().norm() / (end - start).float().norm() for start, end, other in zip(*states, strict=True)
    ]
    return torch.stack(errors).max().item()


if __name__ == "__main__":
    output.quieten_lightning()
    Path(sys.argv[1]).write_text(json.dumps(_sharded_against_cpu()))
