"""Each random operator gives the same on the device as on the CPU, and follows its distribution."""

import pytest
import torch
from harness import assert_same
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence

from sparkgap.comparison.draws import SameDraws

SIZE = (40, 100)
DRAWS = {
    "rand": (lambda x: torch.rand(SIZE, device=x.device), 0.5, 12**-0.5),
    "rand_like": (torch.rand_like, 0.5, 12**-0.5),
    "uniform_": (lambda x: x.clone().uniform_(-1, 3), 1, 4 * 12**-0.5),
    "randn": (lambda x: torch.randn(SIZE, device=x.device, dtype=torch.float64), 0, 1),
    "normal": (lambda x: torch.normal(x, 2.0), 1, 2),
    "normal_": (lambda x: x.clone().normal_(3, 0.5), 3, 0.5),
    "log_normal_": (lambda x: x.clone().log_normal_(1, 0.5).log(), 1, 0.5),
    "bernoulli": (lambda x: torch.bernoulli(x * 0.2), 0.2, 0.4),
    "bernoulli_": (lambda x: x.clone().bernoulli_(0.8), 0.8, 0.4),
    "exponential_": (lambda x: x.clone().exponential_(2), 0.5, 0.5),
    "randint": (lambda x: torch.randint(2, 5, SIZE, device=x.device), 3, (2 / 3) ** 0.5),
    "random_": (lambda x: x.clone().random_(2), 0.5, 0.5),
    "randperm": (lambda x: torch.randperm(4000, device=x.device)[:2000] / 4000, 0.5, 12**-0.5),
    "multinomial": (lambda x: torch.multinomial(x.view(-1, 2).cumsum(1), 1), 2 / 3, 2**0.5 / 3),
    "replacement": (lambda x: torch.multinomial(x[:, :2].cumsum(1), 100, True), 2 / 3, 2**0.5 / 3),
    "dropout": (lambda x: F.dropout(x, 0.2), 1, 0.5),
    "dropout_": (lambda x: F.dropout(x.clone(), 0.2, inplace=True), 1, 0.5),
    "dropout1d": (lambda x: F.dropout1d(x[..., None], 0.2), 1, 0.5),
}


@pytest.mark.xla
@pytest.mark.parametrize("name", DRAWS)
def test_an_operator(runtime, name):
    (draw, mean, deviation), ones = DRAWS[name], torch.ones(SIZE)
    stock = draw(ones)
    with SameDraws().in_force():
        expected, actual = draw(ones), draw(ones.to(runtime.device)).cpu()
    assert_same(actual, expected, 1e-5)
    assert (actual.shape, actual.dtype) == (stock.shape, stock.dtype)
    assert actual.float().mean().item() == pytest.approx(mean, abs=0.08 * deviation)
    assert actual.float().std().item() == pytest.approx(deviation, rel=0.08)
    assert not torch.equal(draw(ones), stock)


@pytest.mark.xla
@pytest.mark.parametrize(("kind", "is_packed"), [(nn.LSTM, True), (nn.GRU, False)])
def test_dropout_between_the_layers_of_an_rnn(runtime, kind, is_packed):
    def run(x):
        output, final = rnn.to(x.device)(pack_padded_sequence(x, [3, 2], batch_first=True) if is_packed else x)
        return [tensor.cpu() for tensor in (output.data, *final)]

    rnn, x = kind(4, 4, 2, dropout=0.5, bidirectional=True, batch_first=True), torch.randn(2, 3, 4)
    with SameDraws().in_force():
        rnn.dropout = 1e-9
        hardly_any, rnn.dropout = run(x), 0.0
        none, rnn.dropout = run(x), 0.5
        expected, actual = run(x), run(x.to(runtime.device))
    assert_same(hardly_any, none, 1e-6)
    assert_same(actual, expected, 1e-5)
    assert not torch.allclose(actual[0], none[0], atol=1e-3)
