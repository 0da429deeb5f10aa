"""What a run says about its breaks, and about compiles that keep coming."""

import re
import runpy
import time

import numpy as np
import pytest
import torch
from harness import Counts, Net, fit, marked_line, matches_cpu
from torch import nn
from torch.utils.data import DataLoader

pytestmark = pytest.mark.xla


def work(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def test_one_run_lists_all_breaks_with_the_dearest_first(tmp_path):
    (path := tmp_path / "site-packages" / "checker" / "finite.py").parent.mkdir(parents=True)
    path.write_text("def check(x):\n    if x.isnan().any():\n        raise ValueError\n    return x + 0\n")
    check = runpy.run_path(str(path))["check"]

    class Several(Net):
        def training_step(self, batch, batch_idx):
            loss = check(self.loss(batch))  # here
            scale = loss.item()
            torch.compiler.disable(work)(0.05)
            return loss * scale

    run = fit(Several, limit_train_batches=6)
    file, line = marked_line(Several).split(":")
    by_line = {int(cut.location.removeprefix(f"{file}:")) - int(line): cut for cut in run.report.fallbacks}
    assert (next(iter(by_line)), sorted(by_line), run.warnings) == (2, [0, 1, 2], [])
    assert by_line[0].reason == f"calls checker, which branches on the value of a tensor ({path}:2)"
    assert ".item()" in by_line[1].reason and by_line[1].remedy and not by_line[0].remedy
    assert not re.search("Dynamo|[Gg]raph", str(run.report).replace(str(tmp_path), ""))


def test_a_slice_of_random_size_is_named_within_ten_batches_and_compiles_nothing_else():
    class Mirroring(Net):
        def build(self):
            return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(16, 16), nn.Tanh())))

        def training_step(self, batch, batch_idx):
            x = batch[0].clone()
            end = int(np.random.permutation(1)[0]) + batch_idx + 2  # here
            x[:, 1:end] = x[:, 1:end].flip(1)
            return self.loss((x, batch[1]))

    counts = Counts()
    run = matches_cpu(Mirroring, callbacks=lambda: [counts], limit_train_batches=10)
    (warning,) = run.warnings
    assert warning.startswith(marked_line(Mirroring)) and re.search(
        r"again and again. Compiling takes [\d.]+ s", warning
    )
    assert counts.per_step("compiles")[-4:] == [1] * 4  # A piece with the model would bring its backward pass too.


def test_a_shape_within_an_object_is_named_within_ten_batches():
    class Graph:
        def __init__(self, rows):
            self.nodes = torch.randn(rows[0], 16)

        def to(self, device, **_):
            self.nodes = self.nodes.to(device)
            return self

    class Graphs(Net):
        def training_step(self, batch):
            return self.net(batch.nodes).square().mean()

        def train_dataloader(self):
            return DataLoader(range(2, 12), collate_fn=Graph)

    (warning,) = matches_cpu(Graphs).warnings
    assert "dimension 0 of batch.nodes" in warning and "torch_geometric" in warning
