"""The loops of RNNs, whose gradients are written out."""

import copy
import random

import pytest
import torch
from harness import assert_same
from torch import nn
from torch.nn.utils import rnn

pytestmark = [pytest.mark.xla, pytest.mark.engine("jax")]

KINDS = {
    "lstm": (nn.LSTM, {}),
    "projected": (nn.LSTM, {"proj_size": 2}),
    "gru": (nn.GRU, {}),
    "tanh": (nn.RNN, {}),
    "relu": (nn.RNN, {"nonlinearity": "relu"}),
}


def derivatives(layer, inputs, lengths, device, order=1):
    """The results, and each order's gradients for the input, the first state and the weights."""
    layer = copy.deepcopy(layer).to(device)
    x, *start = inputs = [each.detach().to(device).requires_grad_() for each in inputs]
    given = rnn.pack_padded_sequence(x, lengths, enforce_sorted=False) if lengths else x
    output, last = layer(given, tuple(start) if len(start) == 2 else start[0])
    found = [[output.data if lengths else output, *(last if len(start) == 2 else [last])]]
    for _ in range(order):
        loss = sum(each.sin().sum() for each in found[-1])
        found.append(torch.autograd.grad(loss, [*inputs, *layer.parameters()], create_graph=True))
    return found


def inputs_for(layer, length, rows):
    sizes = [layer.proj_size or layer.hidden_size, layer.hidden_size][: 1 + isinstance(layer, nn.LSTM)]
    count = layer.num_layers * (1 + layer.bidirectional)
    return [torch.randn(length, rows, layer.input_size), *(torch.randn(count, rows, size) for size in sizes)]


@pytest.mark.parametrize("seed", range(10))
def test_two_orders_of_gradients_are_the_cpus(runtime, seed):
    rng, (kind, options) = random.Random(seed), list(KINDS.values())[seed % 5]
    torch.manual_seed(seed)
    layer = kind(3, 4, rng.choice([1, 1, 2]), bias=rng.random() < 0.7, bidirectional=seed < 5, **options).double()
    length = rng.choice([1, 3, 4])
    inputs = [each.double() for each in inputs_for(layer, length, 3)]
    lengths = [rng.randint(1, length), length, 1] if seed % 2 else None
    found, expected = (derivatives(layer, inputs, lengths, device, 2) for device in (runtime.device, "cpu"))
    runtime.flush()
    assert_same(found, expected, 1e-9)


@pytest.mark.parametrize("name", ["projected", "gru"])
def test_bfloat16_stays_near_float32(runtime, name):
    torch.manual_seed(0)
    kind, options = KINDS[name]
    layer = kind(3, 4, **options).bfloat16()
    inputs = [each.bfloat16() for each in inputs_for(layer, 40, 2)]
    found = derivatives(layer, inputs, None, runtime.device)
    expected = derivatives(layer.float(), [each.float() for each in inputs], None, "cpu")
    runtime.flush()
    for ours, theirs in zip([*found[0], *found[1]], [*expected[0], *expected[1]], strict=True):
        assert ours.dtype == torch.bfloat16
        assert (ours.cpu() - theirs).norm() <= 0.02 * theirs.norm()


def test_a_wide_layer_on_few_rows(runtime):
    torch.manual_seed(0)
    layer = nn.LSTM(3, 64)
    inputs = inputs_for(layer, 3, 2)
    found, expected = (derivatives(layer, inputs, None, device, 2) for device in (runtime.device, "cpu"))
    runtime.flush()
    assert_same(found, expected, 1e-3)


def test_the_result_may_be_changed_in_place(runtime):
    layer, x = nn.GRU(3, 4), torch.randn(5, 2, 3)

    def grads(device):
        own = copy.deepcopy(layer).to(device)
        return torch.autograd.grad(sum(each.mul_(2).sum() for each in own(x.to(device))), list(own.parameters()))

    assert_same(grads(runtime.device), grads("cpu"), 1e-5)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_layer_is_one_loop_each_way_whatever_the_length(engine, runtime, kind):
    layer, sizes = kind(3, 4).to(runtime.device), []
    for length in (5, 500):
        runtime.flush()
        output = layer(torch.ones(length, 2, 3).to(runtime.device))[0]
        text = engine.text_of([output, *torch.autograd.grad(output.sum(), list(layer.parameters()))])
        assert text.count(" while(") == 2
        sizes.append(text.count(" dot("))
    assert sizes[0] <= 10 and sizes[1] <= sizes[0] + 2
