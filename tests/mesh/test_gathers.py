"""Under fsdp on JAX, small weights are gathered together, and stay split outside the step."""

from itertools import pairwise

import pytest
import torch
from harness import Evaluated
from meshes import Shares, compiled_programs, matches_one_cpu, on_mesh, share
from torch import nn

pytestmark = [pytest.mark.xla, pytest.mark.engine("jax")]
FSDP = {"sharding": "fsdp", "replay": "require"}


class Layers(Evaluated):
    widths = (32, 30, 32)  # 4 devices do not divide 30, so one weight is split along its second dimension.

    def build(self):
        sizes = (16, *self.widths)
        inner = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.Tanh())]
        return nn.Sequential(*inner, nn.Linear(sizes[-1], 4))


class Clamping(Layers):
    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            self.net[0].weight.clamp_(-0.2, 0.2)
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("model", [Layers, Clamping])
def test_the_result_is_one_cpus(model):
    matches_one_cpu(model, FSDP)


@pytest.mark.parametrize("model", [Layers, Clamping])
def test_weights_gradients_and_state_stay_split(model):
    class Second(Shares):
        def on_validation_end(self, trainer, module):
            self.seen.append((share(module.net[2].weight),) * 4)

    shares = Second()
    on_mesh(model, FSDP, rows=48, callbacks=lambda: [shares], num_sanity_val_steps=0)
    assert shares.seen == [(0.25,) * 4] * 4


def test_a_deeper_model_makes_no_more_gathers(monkeypatch):
    programs = compiled_programs(monkeypatch)
    for depth in (2, 6):
        programs.clear()
        on_mesh(type("Deep", (Layers,), {"widths": (32,) * depth}), FSDP, rows=32, limit_val_batches=0)
        assert sum(program.as_text().count(" all-gather(") for program in programs) == 1
