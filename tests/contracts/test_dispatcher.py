"""The private names of torch's dispatcher behind the kernels' tables."""

import pytest
import torch

from sparkgap.core import torch_operators
from sparkgap.engines import expectations

aten = torch.ops.aten


def test_schemas_tell_operands_and_writes():
    assert torch_operators.named("sum") is aten.sum.default
    assert torch_operators.tensor_parameters(aten.where.self) == {0: "condition", 1: "self", 2: "other"}
    assert torch_operators.is_mutating(aten.add_.Tensor) and not torch_operators.is_mutating(aten.add.Tensor)
    x, out = torch.zeros(1), torch.zeros(1)
    (written,) = torch_operators.written(aten.neg.out, (x,), {"out": out})
    assert written is out


def test_kernels_are_listed_by_their_own_key():
    assert "mm" in torch_operators.with_kernel("AutocastCPU")
    assert "relu" not in torch_operators.with_kernel("AutocastCPU")


def test_composites_and_decompositions_compute_their_operator():
    x = torch.randn(3, 3)
    torch.testing.assert_close(torch_operators.composite(aten.einsum.default)("ij->j", [x]), x.sum(0))
    torch.testing.assert_close(torch_operators.decomposition(aten.rot90.default)(x), x.rot90())


def test_a_fallback_lasts_for_its_block():
    sparse = torch.eye(2).to_sparse()
    with torch_operators.fallback(lambda operator, *_, **__: 1 / 0, ["SparseCPU"], also=["neg"]):
        for function in (torch.neg, torch.erfc):
            with pytest.raises(ZeroDivisionError):
                function(sparse)
    assert sparse.neg().to_dense()[0, 0] == -1


def test_expectations_spend_no_random_numbers_and_no_memory():
    state, huge = torch.get_rng_state(), torch.empty(10**6, 10**6, device="meta")
    assert expectations.expected(aten.bernoulli.default, (torch.tensor(0.5),), {}) == [((), torch.float32)]
    assert expectations.expected(aten.cumsum.default, (huge.bool(), 0), {}) == [(huge.shape, torch.int64)]
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(expectations.Objection):
        expectations.expected(aten.mm.default, (torch.ones(2, 2).byte(), torch.ones(2, 2)), {})
