"""The doctor's comparisons on all devices of the host. Each runs this module as a program."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch import nn

from sparkgap.backends import catalogue
from sparkgap.backends.base import Backend
from sparkgap.backends.eager import EagerBackend
from sparkgap.backends.xla import library
from sparkgap.cli import output, probe
from sparkgap.cluster import libtpu
from sparkgap.plugins.accelerator import class_of
from sparkgap.plugins.trainer.choices import CHOICES
from sparkgap.plugins.trainer.xla import XLAStrategy

_SECONDS = 600


class _OnRanks(probe.Probe):
    """Each rank takes its own rows of the global batch. Batch norm would see only those, so there is none."""

    def __init__(self, ranks: int) -> None:
        torch.default_generator.manual_seed(0)  # `torch.manual_seed` would claim TorchTPU's chips before the launch.
        super().__init__(0.0)
        self.mixer[1] = nn.Identity()
        self.text = torch.randint(12, (4, 2 * ranks, 8))

    def train_dataloader(self) -> Any:
        own = self.text[:, self.global_rank :: self.trainer.world_size]
        return ([rows.contiguous()] for rows in own)


def check() -> list[probe.Result]:
    """A process that has used one device holds it, and under XLA cannot use all. So call this first."""
    best = next((backend for backend in catalogue.backends() if backend.count()), None)
    if best is None or best.count() == 1:
        return []
    try:
        best.require()
    except (RuntimeError, ImportError):  # The survey says why.
        return []
    variables = libtpu.alone(library().chips()) if best.always_compiles else {}
    return [
        probe.judged(f"{way}, on {best.count()} devices", partial(_in_subprocess, best.name, way, variables), 1e-2)
        for way in _ways(best)
    ]


def _ways(backend: Backend) -> dict[str, Any]:
    """What makes the strategy of each comparison."""
    if not isinstance(backend, EagerBackend):
        return {"fsdp": partial(XLAStrategy, "fsdp", split_batches=True, replay="require")}
    ddp, *sharded = CHOICES.for_several(class_of(backend.name))
    if backend.is_lazy():
        return {"ddp": ddp}
    ways = {"ddp, replayed": partial(ddp, replay="require")} if backend.can_replay else {"ddp": ddp}
    return {**ways, "fsdp": partial(sharded[0], auto_wrap_policy={nn.Sequential})} if sharded else ways


def _in_subprocess(name: str, way: str, variables: dict[str, str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder) / "difference.json"
        command, environment = [sys.executable, "-m", __name__, name, way, str(answer)], {**os.environ, **variables}
        child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_SECONDS)
        if child.returncode:
            errors = [line for line in child.stderr.splitlines() if "Error" in line or "Exception" in line]
            raise RuntimeError(f"exit code {child.returncode}. {errors[-1] if errors else child.stderr[-200:]}")
        return float(json.loads(answer.read_text()))


def _compare(backend: Backend, way: str, answer: Path) -> None:
    torch.set_float32_matmul_precision("highest")
    strategy = _ways(backend)[way]()
    if backend.always_compiles:
        error = probe.difference(probe.fit(accelerator="cpu"), probe.fit(strategy=strategy, devices="auto"))
    else:
        count, saved = backend.count(), answer.with_name("weights.ckpt")
        trainer = L.Trainer(max_epochs=1, barebones=True, strategy=strategy, devices=count)
        trainer.fit(_OnRanks(count))
        trainer.save_checkpoint(saved, weights_only=True)
        if not trainer.is_global_zero:
            return
        L.Trainer(max_epochs=1, barebones=True, accelerator="cpu", devices=1).fit(expected := _OnRanks(count))
        actual = torch.load(saved, weights_only=True)["state_dict"]
        error = probe.largest_error(_OnRanks(count).state_dict(), expected.state_dict(), actual)
    answer.write_text(json.dumps(error))


if __name__ == "__main__":
    output.quieten_lightning()
    _compare(catalogue.backend(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
