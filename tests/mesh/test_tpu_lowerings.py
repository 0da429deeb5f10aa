"""In SPMD mode torch_xla picks a TPU's lowerings by PJRT_DEVICE alone, so a started CPU backend can run them."""

import pytest
import torch
from harness import in_new_process

import sparkgap

pytestmark = [pytest.mark.xla, pytest.mark.engine("torch_xla")]


def test_with_a_tpus_lowerings_indexing_and_resizing_give_the_cpus_results():
    in_new_process(
        """
        import os, torch, sparkgap, torch_xla
        from harness import assert_same
        from sparkgap.cli import checks

        backend = sparkgap.XLAAccelerator.backend
        backend.join_hosts()
        os.environ["PJRT_DEVICE"] = "TPU"
        runtime = sparkgap.backends.xla.library().start_mesh({"data": 4})
        assert "XLA_DENSE_SCATTER_FACTOR" not in os.environ

        cases = [case for cases in checks._OPERATORS.values() for case in cases] + [
            lambda x, index: x.scatter_reduce(1, index, x + 1, "prod"),
            lambda x, index: x.long().scatter(1, index[:, :3], 3),
            lambda x, index: (x < 9).scatter(1, index, False),
            lambda x, index: (1 / (x - x[0, 0])).gather(1, index),
        ]
        inputs = [torch.linspace(-4, 5, 8).view(2, 4), checks._REPEATED]
        with runtime.activated():
            x, index = runtime.upload(inputs)
            assert " gather(" not in torch_xla._XLAC._get_xla_tensors_hlo([x.gather(1, index)])
            assert_same(runtime.download([case(x, index) for case in cases]), [case(*inputs) for case in cases], 1e-6)
        """,
        XLA_USE_SPMD=None,
        XLA_PERSISTENT_CACHE_PATH="",
    )


def test_a_process_that_has_settled_on_the_dense_scatter_is_refused(monkeypatch):
    backend = sparkgap.XLAAccelerator.backend
    backend.join_hosts()
    monkeypatch.setenv("XLA_PERSISTENT_CACHE_PATH", "")
    monkeypatch.setenv("PJRT_DEVICE", "TPU")
    zeros, index = torch.zeros(3, device="xla"), torch.tensor([1, 1]).to("xla")
    assert zeros.scatter(0, index, 7.0).tolist() == [0, 14, 0]
    with pytest.raises(RuntimeError, match=r"adds up values at repeated indices.*XLA_DENSE_SCATTER_FACTOR=0"):
        sparkgap.backends.xla.library().start_mesh({"data": 4})
