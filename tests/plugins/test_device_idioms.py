"""What projects do with `self.device`, or with a tensor's memory, and expect of any device."""

import ctypes
import pickle
from contextlib import ExitStack

import pytest
import torch
from harness import Net, fit, matches_cpu

from sparkgap.core import matmul

pytestmark = pytest.mark.xla


def seeing(look, hook="training_step"):
    """A module that keeps what `look` makes of its scores."""

    class InStep(Net):
        def loss(self, batch):
            self.seen.append(look(self.net(batch[0]).detach()))
            return super().loss(batch)

    class InHook(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.seen.append(look(self.net(batch[0]).detach()))

    return InStep if hook == "training_step" else InHook


PLACES = pytest.mark.parametrize("hook", ["training_step", "on_train_batch_start"])


@PLACES
def test_a_generator_for_the_device_repeats_its_draws(hook):
    def look(scores):
        def seeded(seed):
            return torch.Generator(device=scores.device).manual_seed(seed)

        first, again, other = (torch.randn(3, generator=seeded(s), device=scores.device).tolist() for s in (1, 1, 2))
        where_it_says = torch.randn(3, generator=seeded(1), device=seeded(1).device)  # As diffusers draws.
        return first == again, first == other, where_it_says

    run = matches_cpu(seeing(look, hook), max_steps=2)
    assert run.module.seen[0][:2] == (True, False)
    reasons = [each.reason for each in run.report.fallbacks]
    assert ("draws from a generator of its own" in reasons) == (hook == "training_step")


def test_generators_stay_of_torchs_own_class():
    stock = torch.Generator

    def look(scores):
        class Own(torch.Generator):
            pass

        made = torch.Generator(scores.device)
        kinds = [isinstance(each, kind) for each in (made, Own()) for kind in (torch.Generator, Own)]
        kinds += [issubclass(stock, torch.Generator), issubclass(stock, Own)]
        return type(made) is stock, b"sparkgap" in pickle.dumps(made), kinds

    assert matches_cpu(seeing(look, "on_train_batch_start"), max_steps=1).module.seen[0][:2] == (True, False)
    assert torch.Generator is stock


@PLACES
def test_autocast_has_the_cpus_default_type(hook):
    def look(scores):
        with torch.autocast(scores.device.type):
            return str((scores @ scores.T).dtype)

    assert matches_cpu(seeing(look, hook), max_steps=1).module.seen == ["torch.bfloat16"]


@PLACES
def test_the_device_can_be_waited_for(hook):
    def look(scores):
        doubled = scores * 2
        torch.get_device_module(scores.device).synchronize()
        return doubled

    matches_cpu(seeing(look, hook), max_steps=2)


def test_an_address_lasts_as_long_as_its_variable():
    def look(scores):
        copy = scores.cpu() * 2
        address = copy.data_ptr()
        litter = [torch.ones(32) for _ in range(8)]
        return list((ctypes.c_float * 32).from_address(address)), len(litter)

    run = matches_cpu(seeing(look), max_steps=3)
    assert "works with the address of a tensor or an array" in [each.reason for each in run.report.fallbacks]


@pytest.mark.engine("jax")
def test_safetensors_saves_from_within_a_step():
    from safetensors.torch import load, save

    matches_cpu(seeing(lambda scores: load(save({"scores": scores, "more": scores + 1}))["more"]), max_steps=3)


def test_a_default_device_leaves_the_step_whole():
    class Placeless(Net):
        def on_train_batch_start(self, *_):
            blocks.enter_context(self.device)

        def loss(self, batch):
            return super().loss([batch[0] + torch.ones(16) * batch[0].is_floating_point(), batch[1]])

        def on_train_batch_end(self, *_):
            blocks.close()

    with ExitStack() as blocks:
        assert matches_cpu(Placeless, max_steps=3).steps == (3, 0)


@pytest.mark.parametrize(("on_cuda", "on_cpu", "meant"), [("tf32", "none", "high"), ("tf32", "bf16", "medium")])
def test_the_matmul_precision_may_be_set_by_backend(on_cuda, on_cpu, meant):
    cuda, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    before = cuda.fp32_precision, cpu.fp32_precision
    cuda.fp32_precision, cpu.fp32_precision = on_cuda, on_cpu
    try:
        assert matmul.precision() == meant
        assert fit(Net, max_steps=2).steps == (2, 0)
    finally:
        cuda.fp32_precision, cpu.fp32_precision = before
