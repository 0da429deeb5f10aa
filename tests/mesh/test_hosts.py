import os

import pod
import pytest
import torch
from harness import in_new_process
from meshes import share

import sparkgap

pytestmark = pytest.mark.xla


@pytest.mark.parametrize(("name", "devices"), [("host.py", "2"), ("interleaved_host.py", "8")])
def test_two_hosts(name, devices):
    with pod.started(name, "01", lambda _: {"CPU_NUM_DEVICES": devices}) as hosts:
        assert [host.wait(300) for host in hosts] == [0, 0]


@pytest.mark.parametrize(
    ("mesh", "part"), [({"data": 4}, 0.25), ({"data": 2, "model": 2}, 0.5), ({"model": 2, "data": 2}, None)]
)
def test_a_hosts_rows_become_a_global_tensor(mesh, part):
    strategy, rows = sparkgap.XLAStrategy(mesh=mesh), torch.arange(24.0).view(8, 3)
    runtime = strategy._start().engine
    try:
        uploaded = runtime.upload_parts([rows, rows[:, 0]], "data")
        if part is None:
            assert uploaded is None
            return
        assert [(share(tensor), (tensor + 0).cpu().tolist()) for tensor in uploaded] == [
            (part, rows.tolist()),
            (part, rows[:, 0].tolist()),
        ]
        assert runtime.upload_parts([rows[:7]], "data") is None
    finally:
        strategy._stop()


@pytest.mark.engine("torch_xla")
def test_kaggles_presets_are_dropped_before_the_runtime_starts():
    assert "TPU_PROCESS_ADDRESSES" not in os.environ
    in_new_process(
        """
        import os, torch_xla.runtime
        from sparkgap.backends.xla import XLABackend

        start = torch_xla.runtime.use_spmd
        torch_xla.runtime.use_spmd = lambda: (seen.update(os.environ), start())
        seen = {}
        assert XLABackend().join_hosts()[1] == 4
        assert "PJRT_DEVICE" in seen and not {"TPU_PROCESS_ADDRESSES", "CLOUD_TPU_TASK_ID"} & seen.keys()
        """,
        TPU_PROCESS_ADDRESSES="local",
        CLOUD_TPU_TASK_ID="0",
        XLA_USE_SPMD=None,
    )
