"""Each library's model trains to the CPU's weights, mostly in replayed programs. `make test-libraries` runs this."""

import functools
from contextlib import nullcontext

import pytest
import torch
from setups import BATCHES, SETUPS

from sparkgap.comparison.draws import SameDraws

pytestmark = [pytest.mark.xla, pytest.mark.parametrize("name", SETUPS)]
# Rounding decides the side of some of its many ReLUs. With and without oneDNN, the CPU's own runs are up to 0.02 apart.
LIMITS = {"smp_unet": 5e-2}


def weights(module):
    return {name: each.detach().cpu().double() for name, each in (*module.named_parameters(), *module.named_buffers())}


@functools.cache
def on_device(name):
    with SameDraws().in_force() if SETUPS[name].draws else nullcontext():
        _, trainer = SETUPS[name](strategy=SETUPS[name].strategy())
    return weights(trainer.lightning_module), trainer.strategy.report()


def test_the_cpus_weights(name):
    class Start(SETUPS[name].lightning.Callback):
        def on_train_start(self, trainer, module):
            start.update(weights(module))

    start = {}
    with SameDraws().in_force() if SETUPS[name].draws else nullcontext():
        _, trainer = SETUPS[name](accelerator="cpu", callbacks=[Start()])
    expected, (actual, _) = weights(trainer.lightning_module), on_device(name)
    assert trainer.num_training_batches == BATCHES and actual.keys() == expected.keys()
    moved = {key: (expected[key] - start[key]).norm().item() for key in expected}
    assert max(moved.values()) > 1e-2
    # Each tensor's error is a share of how far training moved it. One that only rounding moves needs the constant.
    shares = {key: torch.dist(actual[key], expected[key]).item() / (moved[key] + 1e-3) for key in expected}
    assert not {key: share for key, share in shares.items() if not share < LIMITS.get(name, 1e-2)}


def test_most_batches_run_whole_or_in_pieces(name):
    _, report = on_device(name)
    assert report.replayed_steps + report.pieced_steps >= 0.8 * BATCHES, report
