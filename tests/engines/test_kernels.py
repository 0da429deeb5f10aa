"""The operators that sparkgap replaces give the CPU's values and gradients."""

import random

import pytest
import torch
from torch.nn import functional as F

pytestmark = pytest.mark.xla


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


@pytest.mark.parametrize("seed", range(16))
def test_convolutions(same_on_both, seed):
    rng = random.Random(seed)
    kernel = [rng.choice([1, 2, 3, 3, 5]) for _ in range(rng.choice([1, 2, 2, 2]))]
    options = {
        "stride": [rng.randint(1, min(size + (seed % 4 == 0), 3)) for size in kernel],
        "padding": [rng.randint(0, size) for size in kernel],
    }
    convolve = F.conv1d if len(kernel) == 1 else F.conv2d
    shapes = [[2, 3, *[size + rng.randrange(6) for size in kernel]], [32, 3, *kernel], [32]]
    same_on_both(lambda *tensors: convolve(*tensors, **options), *shapes[: rng.choice([2, 3])])


@pytest.mark.parametrize(
    ("convolve", "weight", "as_product"),
    [
        (F.conv2d, [16, 4, 3, 3], True),
        (F.conv2d, [4, 4, 3, 3], False),
        (lambda x, weight: F.conv2d(x[..., :2, :2], weight, padding=1), [8, 4, 3, 3], True),
        (lambda x, weight: F.conv2d(x, weight, stride=2, padding=1), [16, 4, 3, 3], True),
        (lambda x, weight: F.conv2d(x, weight, padding="same"), [16, 4, 3, 3], True),
        (lambda x, weight: F.conv2d(x, weight, dilation=2), [16, 4, 3, 3], False),
        (lambda x, weight: F.conv2d(x, weight, groups=2), [16, 2, 3, 3], False),
        (F.conv_transpose2d, [4, 16, 3, 3], False),
        (F.conv2d, [64, 4, 6, 6], False),
    ],
)
def test_which_convolutions_become_products(engine, same_on_both, convolve, weight, as_product):
    if engine.name != "torch_xla":
        return same_on_both(convolve, [2, 4, 7, 8], weight)
    from torch_xla.debug import metrics

    before = metrics.counter_value("xla::mm")
    same_on_both(convolve, [2, 4, 7, 8], weight)
    assert (metrics.counter_value("xla::mm") != before) == as_product


def test_convolutions_have_second_derivatives(same_on_both):
    def penalty(x, weight):
        output = F.conv2d(x, weight / 8, stride=2, padding=1)
        return torch.autograd.grad(output.sin().sum(), x, create_graph=True)[0]

    same_on_both(penalty, [2, 3, 6, 5], [16, 3, 3, 3])


@pytest.mark.parametrize(
    "view", [lambda x: x[0, :3, :3], lambda x: x[::2], lambda x: x[0].expand(2, 4, 4), torch.clone]
)
def test_determinants_of_views(same_on_both, view):
    same_on_both(lambda x: torch.det(view(x)) + torch.slogdet(view(x))[1] + torch.det(view(x).mT), [3, 4, 4])
