"""The operators that sparkgap replaces give the CPU's values and gradients."""

import random

import pytest
import torch
from harness import assert_same
from torch.nn import functional as F

from sparkgap.backends.xla import XLABackend

pytestmark = pytest.mark.xla


@pytest.fixture
def same_on_both():
    runtime = XLABackend().start(0)

    def results(function, shapes, device):
        torch.manual_seed(0)
        inputs = [torch.randn(shape).to(device).requires_grad_() for shape in shapes]
        output = function(*inputs)
        grads = torch.autograd.grad(output, inputs, torch.randn(output.shape).to(device))
        runtime.cut()
        return output, grads

    with runtime.activated():
        yield lambda function, *shapes: assert_same(
            results(function, shapes, runtime.device), results(function, shapes, "cpu"), 2e-5
        )


@pytest.mark.parametrize("seed", range(10))
def test_sums(same_on_both, seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 7, 40]) for _ in range(rng.randrange(2, 4))]
    dims, keepdim = rng.choice([[0], [0, 1], [1, 0], [-1], [-len(shape)]]), rng.random() < 0.5
    same_on_both(lambda x: x.sum(dims, keepdim), [40, *shape[1:]])


@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True}, {"scale": 0.0}, {"attn_mask": torch.ones(3, 5, dtype=torch.bool).triu(4)}]
)
def test_attention(same_on_both, options):
    def attend(q, k, v):
        moved = {name: value.to(q.device) if torch.is_tensor(value) else value for name, value in options.items()}
        return F.scaled_dot_product_attention(q, k, v, **moved)

    same_on_both(attend, [2, 2, 3, 4], [2, 2, 5, 4], [2, 2, 5, 6])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [[8, 3], [40, 3, 2], [2, 3, 5, 4]])
def test_batch_norm(same_on_both, shape, training):
    def normalise(x, weight, bias):
        mean, variance = torch.full((3,), 0.5, device=x.device), torch.full((3,), 2.0, device=x.device)
        return torch.cat([F.batch_norm(x, mean, variance, weight, bias, training).flatten(), mean, variance])

    same_on_both(normalise, shape, [3], [3])


def test_batch_norm_has_second_derivatives(same_on_both):
    def penalty(x, weight):
        output = F.batch_norm(x, None, None, weight, training=True)
        return torch.autograd.grad(output.sin().sum(), x, create_graph=True)[0]

    same_on_both(penalty, [40, 3, 2], [3])


@pytest.mark.parametrize("index", [lambda x: x > 0, lambda x: x[:, 0] > 0, lambda x: (x[:, 0] > 0).long()])
def test_assigning_a_number(same_on_both, index):
    def assign(x):
        y = x * 2
        y[index(x)] = 0.5
        return y

    same_on_both(assign, [4, 3])
