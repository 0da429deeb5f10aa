"""Fit on four XLA devices, and on one CPU with the same global batch."""

import engine_kits
import lightning as L
from harness import assert_same, fit, loader

import sparkgap

TENSOR_PARALLEL = {
    "mesh": {"data": 2, "model": 2},
    "rules": {"net.0.weight": ("model", None), r"2\.weight$": (None, "model")},
}


def sized(model, size, rows=99):
    """99 rows leave a last global batch of 3, 102 one of 6 and so on, which no mesh here divides."""

    class Sized(model):
        def train_dataloader(self):
            return loader(0, size, rows, shuffle=True)

        def val_dataloader(self):
            return loader(0, size, 21)

        test_dataloader = predict_dataloader = val_dataloader

    return Sized


def on_mesh(model, options, rows=102, **flags):
    size = 16 if options.get("split_batches") else 4
    return fit(sized(model, size, rows), strategy=sparkgap.XLAStrategy(**options), **flags)


def matches_one_cpu(model, options, tolerance=5e-5, rows=102, **flags):
    run = on_mesh(model, options, rows, **flags)
    assert_same(run.observed(), fit(sized(model, 16, rows), "cpu", **flags).observed(), tolerance)
    return run


def share(tensor):
    """The part of a tensor that one device holds."""
    return engine_kits.installed()[0].first_shard(tensor).numel() / tensor.numel()


class Shares(L.Callback):
    """Notes after each batch which part of the first weight, its gradient, its state and the batch one device holds."""

    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        weight = module.net[0].weight
        state = next(value for value in trainer.optimizers[0].state[weight].values() if value.dim())
        self.seen.append(tuple(map(share, (weight, weight.grad, state, batch[0]))))


def compiled_programs(monkeypatch):
    """A list that gets each program which the JAX engine asks of its cache from now on."""
    from sparkgap.engines.jax import cache

    found, stock = [], cache.compiled

    def compiled(*args):
        found.extend(programs := stock(*args))
        return programs

    monkeypatch.setattr(cache, "compiled", compiled)
    return found
