"""Lowerings that have one form for the CPU backend and another for chips."""

import random

import pytest
import torch
from torch.nn import functional as F

pytestmark = [pytest.mark.xla, pytest.mark.engine("jax")]


@pytest.fixture(params=["cpu", "tpu"])
def platform(request, runtime, monkeypatch):
    from sparkgap.engines.jax import target

    monkeypatch.setattr(target.current, "platform", request.param)
    return request.param


@pytest.mark.parametrize("length", [33, 40, 48, 64, 72, 1024, 1056])
def test_long_rows(same_on_both, length):
    same_on_both(lambda x: x.softmax(-1) + x.log_softmax(-1) + F.layer_norm(x, [length]), [2, 3, length])


@pytest.mark.parametrize("odd", [float("nan"), float("inf"), -float("inf")])
def test_a_long_row_keeps_what_is_no_number(runtime, odd):
    x = torch.randn(3, 64)
    x[1, 37] = odd
    torch.testing.assert_close(x.to(runtime.device).softmax(-1).cpu(), x.softmax(-1), equal_nan=True)


@pytest.mark.parametrize("seed", range(3))
def test_max_pooling(same_on_both, platform, seed):
    rng = random.Random(seed)
    options = {"stride": rng.randint(1, 3), "padding": rng.randint(0, 1), "ceil_mode": rng.random() < 0.5}
    same_on_both(lambda x: F.max_pool2d(x, 3, **options), [2, 3, 8, 7])


def test_a_convolution_with_fewer_positions_than_channels_is_a_product_on_the_cpu_alone(engine, runtime, platform):
    x, weight = torch.randn(2, 32, 2, 2), torch.randn(32, 32, 3, 3)
    result = F.conv2d(x.to(runtime.device), weight.to(runtime.device), padding=1)
    assert (" convolution(" in engine.text_of([result])) == (platform == "tpu")
    torch.testing.assert_close(result.cpu(), F.conv2d(x, weight, padding=1), rtol=1e-4, atol=1e-4)
