"""A mixture of experts has the CPU's result and stays on the device, however its rows are routed."""

import random
from itertools import accumulate, pairwise

import pytest
import torch
from harness import assert_same, matches_cpu
from models import Experts

from sparkgap.engines.lazy.experts import grouped_product


def group_by_group(rows, weights, ends):
    parts = [rows[start:end] @ weight for weight, (start, end) in zip(weights, pairwise([0, *ends]), strict=True)]
    return torch.cat([*parts, rows.new_zeros(len(rows) - ends[-1], weights.shape[2])])


def with_gradients(function, *operands):
    operands = [each.clone().requires_grad_() for each in operands]
    result = function(*operands)
    return result, torch.autograd.grad(result.square().sum(), operands)


@pytest.mark.parametrize("seed", range(4))
def test_any_routing_gives_each_groups_own_product(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(100):
        ends = list(accumulate(chance.choice([0, 0, 1, 2, 3, 8, 21]) for _ in range(chance.randint(1, 6))))
        rows, weights = torch.randn(ends[-1] + chance.choice([0, 0, 5]), 3), torch.randn(len(ends), 3, 2)
        # An infinity must reach no other group, as it would through a product with zero.
        spoilt = chance.choice([rows, weights, torch.ones(1)]).view(-1)
        spoilt[chance.randint(0, len(spoilt)) :][:1] = torch.nan
        assert_same(
            with_gradients(lambda x, w, ends=ends: grouped_product(x, w, torch.tensor(ends)), rows, weights),
            with_gradients(lambda x, w, ends=ends: group_by_group(x, w, ends), rows, weights),
            1e-4,
        )


@pytest.mark.xla
@pytest.mark.parametrize("ends", [[3, 6, 9], [0, 9, 9], [1, 2, 9]])
def test_grouped_mm(runtime, same_on_both, ends):
    def product(rows, weights):
        with torch.autocast(rows.device.type, torch.bfloat16):
            return torch._grouped_mm(rows, weights.mT, torch.tensor(ends, dtype=torch.int32).to(rows.device))

    same_on_both(product, [9, 4], [3, 8, 4])
    assert runtime.new_cpu_operators() == {}


@pytest.mark.xla
def test_grouped_mm_keeps_its_other_forms_and_its_errors(runtime, same_on_both):
    same_on_both(torch._grouped_mm, [2, 4, 4], [2, 4, 8])
    operands = torch.ones(4, 4), torch.ones(2, 4, 4), torch.tensor([1, 4])
    with pytest.raises(RuntimeError, match="int32"):
        torch._grouped_mm(*(each.to(runtime.device) for each in operands))


@pytest.mark.xla
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    ("bins", "low", "high", "on_host"),
    [(8, 0, 7, False), (7, 0, 7, False), (3, -2, 9, False), (1, 0, 0, True), (4, 0.5, 6.5, True)],
)
def test_histc_counts_integers_as_the_cpu_counts_floats(runtime, dtype, bins, low, high, on_host):
    values = torch.randint(-3, 12, (20, 5), generator=torch.Generator().manual_seed(0), dtype=dtype)
    counts = torch.histc(values.to(runtime.device), bins, low, high)
    assert_same(counts, torch.histc(values.float(), bins, low, high).to(dtype))
    assert bool(runtime.new_cpu_operators()) == on_host


@pytest.mark.xla
@pytest.mark.parametrize(
    ("replay", "precision", "tolerance"), [("require", 32, 1e-4), ("require", "bf16-true", 5e-2), (False, 32, 1e-4)]
)
def test_hugging_faces_experts_with_checkpointing(replay, precision, tolerance):
    run = matches_cpu(Experts, replay, tolerance, precision=precision, limit_train_batches=3, limit_val_batches=0)
    assert run.report.cpu_operators == {}


@pytest.mark.xla
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_loss_that_balances_the_experts(is_checkpointed):
    """A hook collects the router's logits, which within a region is a lasting change."""

    class Balanced(Experts):
        def build(self):
            model = super().build()
            model.config.output_router_logits, model.router_aux_loss_coef = True, 1.0
            if not is_checkpointed:
                model.activation_checkpointing_disable()
            return model

    run = matches_cpu(Balanced, tolerance=1e-4, limit_train_batches=2, limit_val_batches=0)
    assert run.steps == ((0, 2) if is_checkpointed else (2, 0))
