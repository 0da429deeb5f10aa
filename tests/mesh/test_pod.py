"""What differs on several hosts and on a TPU, with torch_xla's answers about them faked."""

import importlib

import pytest
import torch
from harness import Counts
from meshes import share

import sparkgap

pytestmark = [pytest.mark.xla, pytest.mark.engine("torch_xla")]
ROWS = torch.arange(48.0).view(8, 6)
BY_ROWS, BY_COLUMNS = (("data",), ()), ((), ("data",))


@pytest.fixture
def runtime(monkeypatch):
    """Two hosts to sparkgap, though this process has all four devices."""
    import torch_xla

    from sparkgap.engines.torch_xla.mesh import XLAMeshEngine

    sparkgap.XLAAccelerator.backend.join_hosts()
    monkeypatch.setattr(torch_xla._XLAC, "_xla_get_num_processes", lambda: 2)
    runtime = XLAMeshEngine({"data": 4}, [[0, 2], [1, 3]])
    with runtime.activated():
        yield runtime


def compiles_of(function):
    before = Counts.now()["compiles"]
    function()
    return Counts.now()["compiles"] - before


def test_split_tensors_are_read_by_one_program_that_is_kept(runtime):
    def read(scale, specs):
        values = [ROWS * scale, -ROWS, ROWS[:5].long(), scale < ROWS]
        tensors = runtime.upload(values, specs)
        for copy, value in zip(runtime.download(tensors), values, strict=True):
            assert copy.dtype == value.dtype and torch.equal(copy, value)
        assert [runtime.is_whole(tensor) for tensor in tensors] == [not any(spec) for spec in specs]

    specs = [BY_ROWS, (), BY_ROWS, BY_COLUMNS]
    assert [compiles_of(lambda scale=scale: read(scale, specs)) for scale in (2, 3)] == [1, 0]
    read(4, [BY_COLUMNS, (), BY_COLUMNS, BY_ROWS])


def test_a_large_model_is_made_whole_a_part_at_a_time(runtime, monkeypatch):
    import torch_xla

    fetch, counts = torch_xla._XLAC._xla_get_cpu_tensors, []
    monkeypatch.setattr("sparkgap.engines.torch_xla.private.spmd._BYTES_AT_ONCE", 2 * ROWS.nbytes)
    monkeypatch.setattr(torch_xla._XLAC, "_xla_get_cpu_tensors", lambda some: counts.append(len(some)) or fetch(some))
    values = [ROWS + offset for offset in range(5)]
    assert all(map(torch.equal, runtime.download(runtime.upload(values, [BY_ROWS] * 5)), values))
    assert list(filter(None, counts)) == [2, 2, 1]


def test_reading_a_split_tensor_again_compiles_nothing(runtime):
    first, second = runtime.upload([ROWS, -ROWS], [BY_ROWS] * 2)
    assert torch.equal(first.cpu(), ROWS)
    assert compiles_of(lambda: torch.testing.assert_close(second.cpu(), -ROWS)) == 0


def test_one_host_alone_can_read_small_results_while_gradients_and_large_ones_stay_split(runtime):
    batch, weight = runtime.upload([ROWS, ROWS[:4]], [BY_ROWS] * 2)

    def step(tensors):
        return [tensors[0] + 1, tensors[0][..., None].expand(8, 6, 2**15) + 1, tensors[1] * 2, None]

    inputs = [batch, weight.requires_grad_()]
    small, large, gradient, nothing = runtime.compile(step, inputs)(inputs)
    assert (share(small), share(large), share(gradient), nothing) == (1, 0.25, 0.25, None)
    assert compiles_of(lambda: torch.testing.assert_close(small.cpu(), ROWS + 1)) == 0


@pytest.mark.parametrize(
    ("variables", "address"),
    [
        ({}, "127.0.0.3"),
        ({"TORCH_DIST_INIT_BARRIER": "0", "XLA_USE_DUMMY_STORE": "1"}, "127.0.0.3"),
        ({"TORCHELASTIC_USE_AGENT_STORE": "True"}, "127.0.0.2"),
        ({"TPU_WORKER_HOSTNAMES": ""}, "127.0.0.2"),
    ],
)
def test_hosts_meet_where_the_store_is_served(runtime, monkeypatch, variables, address):
    """This is process 0 but worker 1, and the launcher names worker 0."""
    from sparkgap.engines.torch_xla import private

    pod = {"TPU_WORKER_HOSTNAMES": "127.0.0.2,127.0.0.3", "TPU_WORKER_ID": "1", "MASTER_ADDR": "127.0.0.2"}
    for name, value in (pod | variables).items():
        monkeypatch.setenv(name, value)
    importlib.import_module("torch_xla.distributed.xla_backend")
    asked = []
    monkeypatch.setattr("torch_xla._internal.rendezvous._store", None)
    monkeypatch.setattr("torch_xla.runtime.device_type", lambda: "TPU")
    monkeypatch.setattr(
        torch.distributed, "TCPStore", lambda host, *_, **__: asked.append(host) or torch.distributed.HashStore()
    )
    private.chips.host_store()
    assert asked == [address]


def test_a_tpu_in_spmd_mode_does_not_pass_off_the_hosts_memory_as_its_own(runtime, monkeypatch):
    import torch_xla

    monkeypatch.setattr("torch_xla.runtime.device_type", lambda: "TPU")
    monkeypatch.setattr("torch_xla._internal.tpu.num_available_chips", lambda: 4)
    monkeypatch.setattr(torch_xla, "_found_libtpu", True)
    with pytest.warns(UserWarning, match="TPU backend keeps no memory figures in this run"):
        assert list(sparkgap.TPUAccelerator().get_device_stats(0)) == ["compile count"]
