import math
import re
from functools import partial

import pytest
import torch
from harness import assert_same
from torch.nn import functional as F

pytestmark = [pytest.mark.xla, pytest.mark.engine("jax")]
attend = F.scaled_dot_product_attention


@pytest.fixture
def short_is_long(monkeypatch):
    monkeypatch.setattr("sparkgap.engines.jax.composites.attention._SHORT", 0)
    monkeypatch.setattr("sparkgap.engines.jax.composites.attention._BLOCK", 0)


@pytest.fixture
def as_on_a_tpu(runtime, short_is_long, monkeypatch):
    from sparkgap.engines.jax import target

    monkeypatch.setattr(target.current, "platform", "tpu")


def hiding(q, k, v):
    """The first rows see nothing."""
    return attend(q, k, v, torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril(-3))


@pytest.mark.parametrize(
    ("function", "others"),
    [
        (attend, []),
        (partial(attend, is_causal=True, scale=0.3), []),
        (hiding, []),
        (attend, [[1, 1, 1, 140]]),
        (lambda q, k, v: attend(q, k[:, :1], v[:, :1], enable_gqa=True), []),
    ],
)
def test_attention_in_blocks_has_the_cpus_values_and_gradients(same_on_both, short_is_long, function, others):
    same_on_both(function, [2, 2, 300, 8], [2, 2, 140, 8], [2, 2, 140, 4], *others)


def test_the_backward_pass_drops_what_the_forward_pass_dropped(runtime, short_is_long):
    q = torch.randn(1, 1, 300, 4).to(runtime.device)
    v = torch.eye(300)[None, None].to(runtime.device).requires_grad_()
    weights = attend(q, q, v, dropout_p=0.25)
    weights.sum().backward()
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert_same(v.grad[0, 0, :, 0], weights[0, 0].sum(0), 1e-4)


def test_a_long_sequence_makes_no_square_array(engine, runtime):
    q = torch.ones(1, 1, 8192, 2).to(runtime.device).requires_grad_()
    text = engine.text_of(torch.autograd.grad(attend(q, q, q, is_causal=True).sum(), q))
    sizes = [math.prod(map(int, shape.split(","))) for shape in re.findall(r"\w\[([0-9,]+)\]", text)]
    assert 8192 * 2 <= max(sizes) <= 8192**2 / 8


@pytest.mark.parametrize("is_causal", [True, False])
def test_a_tpu_gets_the_pallas_kernel(same_on_both, as_on_a_tpu, monkeypatch, recwarn, is_causal):
    from jax.experimental.pallas import tpu

    from sparkgap.engines.jax.composites import attention

    monkeypatch.setattr(attention, "safe_softmax", lambda *_: pytest.fail("attention was computed in blocks"))
    with tpu.force_tpu_interpret_mode():
        same_on_both(partial(attend, is_causal=is_causal), *[[1, 1, 256, 16]] * 3)
    assert not [each for each in recwarn if "does not compile" in str(each.message)]


def test_a_kernel_that_does_not_compile_gives_way_to_blocks(same_on_both, as_on_a_tpu):
    """Outside interpret mode, the CPU backend really cannot compile it."""
    with pytest.warns(UserWarning, match=r"does not compile for queries of shape \[1, 2, 128, 8\].*in blocks"):
        same_on_both(attend, *[[1, 2, 128, 8]] * 3)
