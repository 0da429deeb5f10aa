"""Work that is not replayed: torch's views and in-place changes, recorded and run as cached programs."""

import copy
import math
import pickle
import random

import pytest
import torch
from harness import assert_same
from torch import nn

pytestmark = [pytest.mark.xla, pytest.mark.engine("jax")]


def a_view(chance, x):
    """Returns a function, so that both devices take the same view."""
    if not x.dim() or not x.numel():
        return lambda t: t.unsqueeze(0)
    dim, other = chance.randrange(x.dim()), chance.randrange(x.dim())
    start, step = chance.randrange(x.shape[dim]), chance.randint(1, 3)
    views = [
        lambda t: t.transpose(dim, other),
        lambda t: t.select(dim, start),
        lambda t: t[(slice(None),) * dim + (slice(start, None, step),)],
        lambda t: t.narrow(dim, 0, start + 1),
        lambda t: t.unsqueeze(dim),
        lambda t: t.reshape(-1),
        lambda t: t.unflatten(dim, (math.gcd(t.shape[dim], step + 1), -1)),
        lambda t: t.unfold(dim, start + 1, start + step),
        lambda t: t.diagonal(step - 2, dim, other) if dim != other else t,
    ]
    return chance.choice(views)


@pytest.mark.parametrize("seed", range(12))
def test_random_views_and_writes_alias_as_on_the_cpu(runtime, seed):
    chance, base = random.Random(seed), torch.arange(120.0).view(4, 5, 6)
    pairs = [(base, base.to(runtime.device))]
    for number in range(25):
        pair = chance.choice(pairs[-4:] + pairs[:1])
        if chance.random() < 0.6:
            pairs.append(tuple(map(a_view(chance, pair[0]), pair)))
            continue
        change = chance.choice([torch.Tensor.add_, torch.Tensor.fill_, lambda t, n: t.copy_(t.flip(()) * -n % 97)])
        for tensor in pair:
            change(tensor, number)
        if chance.random() < 0.3:
            runtime.flush()
    assert [each.stride() for each, _ in pairs] == [each.stride() for _, each in pairs]
    assert_same(runtime.download([each for _, each in pairs]), [each for each, _ in pairs])


def test_a_slice_that_was_split_into_dimensions_takes_no_gather(engine, runtime):
    """So lies the gradient of a vision transformer's patches, behind that of its class token."""
    tokens = torch.randn(2, 10, 4)
    found, expected = (x[:, 1:].mT.unflatten(-1, (3, 3)) * 2 for x in (tokens.to(runtime.device), tokens))
    assert " gather(" not in engine.text_of([found])
    assert_same(found, expected)


def test_many_operators_are_one_program_and_python_numbers_are_its_inputs(engine, runtime):
    def work(x, number):
        for _ in range(20):
            x = (x * number + 1 / number).clamp(max=number).lerp(x, 1 / number).masked_fill(x > number, -number)
        return x

    x, counts = torch.linspace(-3, 3, 7), []
    for number in (2.5, 3.25, 1.75):
        assert_same(work(x.to(runtime.device), number), work(x, number), 1e-5)
        counts.append(engine.counts())
    assert [(each["compiles"], each["executions"]) for each in counts] == [
        (counts[0]["compiles"], counts[0]["executions"] + more) for more in range(3)
    ]


def test_a_change_in_place_takes_over_the_buffer_unless_a_copy_needs_it(engine, runtime):
    x = torch.zeros(2**19).to(runtime.device) + 1
    before = engine.addresses([x])
    assert engine.addresses([x.add_(1)]) == before
    kept = x.clone()
    assert (x.add_(1).sum().item(), kept.sum().item()) == (3 * 2**19, 2 * 2**19)


def test_tensors_are_plain_and_can_be_copied_pickled_and_printed(runtime):
    layer = nn.Linear(2, 2)
    expected = copy.deepcopy(layer).state_dict()
    layer.to(runtime.device)
    assert (type(layer.weight), type(layer.weight * 2), layer.weight.device.type) == (nn.Parameter, torch.Tensor, "jax")
    copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
    layer.weight.data.fill_(0.5)
    for each in copies:
        assert_same(each.state_dict(), expected)
    assert repr(layer.weight.detach()[0]) == "tensor([0.5000, 0.5000], device='jax:0')"


def test_running_out_of_memory_names_the_sizes_and_remedies(runtime):
    huge = torch.ones(()).to(runtime.device).expand(2**23, 2**23) + 1
    with pytest.raises(RuntimeError, match=r"(?s)results take 268,435,456 MB.*smaller batch.*bf16-mixed.*fsdp"):
        huge.cpu()
    assert (torch.ones(2).to(runtime.device) + 1).tolist() == [2, 2]


def test_addresses_tell_which_tensors_share_memory(runtime, tmp_path):
    from safetensors.torch import load_file, save_model

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).to(runtime.device)
    model[1].weight = model[0].weight
    assert len({tensor.data_ptr() for tensor in model.state_dict().values()}) == 3
    save_model(model, "model.safetensors")
    assert_same(load_file("model.safetensors"), dict(sorted(model.named_parameters())))
    torch.save(model.state_dict(), "model.pt")
    assert_same(torch.load("model.pt"), model.state_dict())


@pytest.mark.parametrize(("shape", "counts"), [((), ()), ((), (2, 3)), ((2, 3), (2, 1, 3)), ((2, 3), (0, 2))])
def test_repeat(same_on_both, shape, counts):
    same_on_both(lambda x: x.repeat(counts), shape)
