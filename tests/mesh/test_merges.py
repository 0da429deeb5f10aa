"""Under JAX, each device computes its own part of a batch, also where torch joins the batch to the time before it."""

import random
import re

import pytest
import torch
from harness import assert_same
from meshes import compiled_programs, matches_one_cpu, on_mesh
from models import LSTM, Gentle, Transformer
from torch import nn
from torch.nn import functional as F

from sparkgap.backends import xla

pytestmark = [pytest.mark.xla, pytest.mark.engine("jax")]


class TimeFirst(Gentle):
    def build(self):
        head = nn.Sequential(nn.Linear(8, 16), nn.GLU(), nn.LayerNorm(8), nn.Linear(8, 4))
        return nn.ModuleList([nn.GRU(4, 8), head])

    def loss(self, batch):
        rows = self.net[0](batch[0].view(-1, 4, 4).transpose(0, 1))[0].flatten(0, 1)
        return F.cross_entropy(self.net[1](rows), batch[1].repeat(4))


class Picking(Gentle):
    def loss(self, batch):
        scores = self.net(batch[0]).log_softmax(-1)
        return -scores.scatter(1, 3 - batch[1][:, None], 0.0).gather(1, batch[1][:, None]).mean()


class Stacked(Gentle):
    def loss(self, batch):
        first, second = torch.stack([self.net(batch[0]), self.net(-batch[0])]).tanh().unbind()
        return F.cross_entropy(first - second, batch[1])


@pytest.mark.parametrize("model", [TimeFirst, Picking, Stacked, LSTM])
def test_the_result_is_one_cpus(model):
    matches_one_cpu(model, {"replay": "require"})


@pytest.mark.parametrize(
    ("model", "precision"),
    [(Transformer, "bf16-mixed"), *((model, 32) for model in (Transformer, TimeFirst, Picking, Stacked, LSTM))],
)
def test_devices_exchange_only_sums_and_none_within_a_loop(monkeypatch, model, precision):
    programs = compiled_programs(monkeypatch)
    on_mesh(model, {"replay": "require"}, rows=32, limit_val_batches=0, precision=precision)
    (text,) = {text for program in programs if " dot(" in (text := program.as_text())}
    assert set(re.findall(r" (all-[\w-]+|collective-permute)\(", text)) == {"all-reduce"}
    assert " all-reduce(" not in text.partition("\nENTRY")[0]


def a_change(chance, shape):
    """Returns a function of a tensor of that shape, and of a source of other tensors."""
    dim, order = chance.randrange(len(shape)), chance.sample(range(len(shape)), len(shape))
    size = shape[dim]
    start, factor = chance.choice([0, size // 2, size // 3]), chance.choice([f for f in (1, 2, 3, 4) if size % f == 0])
    changes = [
        *[lambda x, new: x.permute(order).flatten(0, min(1, x.dim() - 1))] * 3,
        lambda x, new: x.permute(order),
        lambda x, new: x.unflatten(dim, (factor, -1)),
        lambda x, new: (x * new(shape[dim:]) + new([])).tanh(),
        lambda x, new: x + x.sum(dim, keepdim=True) / size,
        lambda x, new: x.softmax(dim),
        lambda x, new: F.linear(x, new([3, shape[-1]]), new([3])) / shape[-1],
        lambda x, new: torch.atleast_2d(x).mT @ torch.atleast_2d(x).tanh() / x.numel(),
        lambda x, new: x.narrow(dim, start, max(1, size // 2)),
        lambda x, new: torch.cat([x, x.sin()], dim),
        lambda x, new: x.slice_scatter(x.narrow(dim, start, size - start).cos(), dim, start),
        lambda x, new: F.pad(x, (1, 0)),
        lambda x, new: x.cumsum(dim).flip(dim),
    ]
    return chance.choice(changes)


@pytest.mark.parametrize("seed", range(24))
def test_random_work_on_joined_rows_has_the_cpus_result(seed):
    def results(batch):
        chance, generator, weights = random.Random(seed), torch.Generator().manual_seed(seed), []

        def new(shape):
            weights.append(torch.randn(shape, generator=generator).double().to(batch.device).requires_grad_())
            return weights[-1]

        x = (batch * new([4])).transpose(0, 1).flatten(0, 1)
        for _ in range(6):
            x = a_change(chance, x.shape)(x, new)
        return x, torch.autograd.grad(x.sin().sum(), weights)

    batch = torch.randn(8, 6, 4, generator=torch.Generator().manual_seed(seed)).double()
    engine = xla.library().start_mesh({"data": 4})
    with engine.activated():
        (split,) = engine.upload([batch], [(("data",),)])
        assert not engine.is_whole(split)
        assert_same(results(split), results(batch), 1e-9)
