import os

import lightning as L
import psutil
import pytest
import torch
from engine_kits import DEVICE
from harness import Net, fit, in_new_process, trainer
from lightning.fabric.accelerators import XLAAccelerator as StockAccelerator
from lightning.fabric.accelerators.registry import _AcceleratorRegistry
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from sparkgap import SingleDeviceXLAStrategy, TPUAccelerator, XLAAccelerator

pytestmark = pytest.mark.xla


@pytest.fixture
def unstarted(engine, monkeypatch):
    """Starting the runtime would claim a chip, and fails the test."""
    XLAAccelerator().setup_device(engine.device())
    engine.unstart(monkeypatch)


@pytest.fixture
def attach_tpu(engine, monkeypatch, unstarted):
    def attach(chips, kind, selected="TPU", libtpu=True):
        engine.attach(monkeypatch, chips, kind, libtpu)
        monkeypatch.setenv("PJRT_DEVICE", selected)

    yield attach
    for answer in (StockAccelerator.auto_device_count, StockAccelerator.is_available):
        answer.cache_clear()  # Lightning would go on seeing the chips.


def test_without_a_chip_xla_is_available_and_tpu_is_not():
    assert (XLAAccelerator.is_available(), XLAAccelerator.auto_device_count()) == (True, 1)
    assert (TPUAccelerator.is_available(), TPUAccelerator.auto_device_count()) == (False, 0)
    assert XLAAccelerator.get_parallel_devices(XLAAccelerator.parse_devices("auto")) == [torch.device(DEVICE, 0)]
    with pytest.raises(RuntimeError, match=r"No TPU chip.*Use XLAAccelerator"):
        TPUAccelerator().setup_device(torch.device(DEVICE, 0))
    with pytest.raises(MisconfigurationException, match=r"TPUAccelerator.*not available"):
        trainer(strategy=SingleDeviceXLAStrategy(accelerator=TPUAccelerator()))


@pytest.mark.parametrize(("chips", "kind", "devices"), [(4, "v3-8", 8), (4, "v4-8", 4), (1, "v6e-1", 1), (8, "?", 8)])
def test_chips_are_counted_without_starting_the_runtime(attach_tpu, chips, kind, devices):
    attach_tpu(chips, kind)
    assert XLAAccelerator.auto_device_count() == TPUAccelerator.auto_device_count() == devices
    assert TPUAccelerator.get_parallel_devices(-1) == [torch.device(DEVICE, index) for index in range(devices)]


@pytest.mark.parametrize(
    ("kind", "visible", "devices"), [("v4-8", "2", 1), ("v4-8", "0, 1", 2), ("v3-8", "3", 2), ("v4-8", "", 4)]
)
def test_only_visible_chips_count(attach_tpu, monkeypatch, kind, visible, devices):
    attach_tpu(4, kind)
    monkeypatch.setenv("TPU_VISIBLE_CHIPS", visible)
    assert XLAAccelerator.auto_device_count() == TPUAccelerator.auto_device_count() == devices


def test_a_broken_list_of_chips_is_named(attach_tpu, monkeypatch):
    attach_tpu(4, "v4-8")
    monkeypatch.setenv("TPU_VISIBLE_CHIPS", "0;1")
    assert not TPUAccelerator.is_available()
    with pytest.raises(RuntimeError, match="TPU_VISIBLE_CHIPS='0;1' is not valid"):
        SingleDeviceXLAStrategy()


@pytest.mark.parametrize(
    ("precision", "words"), [("highest", "6 bfloat16 passes, to match the CPU's. For speed"), ("medium", "less exact")]
)
def test_a_tpu_says_once_how_it_multiplies(attach_tpu, monkeypatch, caplog, precision, words):
    monkeypatch.setattr(torch, "get_float32_matmul_precision", lambda: precision)
    accelerator = XLAAccelerator()
    accelerator.setup_device(torch.device(DEVICE, 0))
    assert "matmul" not in caplog.text
    attach_tpu(4, "v4-8")
    for _ in range(2):
        accelerator.setup_device(torch.device(DEVICE, 0))
    (said,) = {record for record in caplog.records if f"matmul precision is {precision!r}" in record.getMessage()}
    assert words in said.getMessage()


def test_a_trainer_on_a_tpu_neither_starts_it_nor_calls_it_idle(engine, attach_tpu, recwarn):
    attach_tpu(4, "v4-8")
    strategy = SingleDeviceXLAStrategy(accelerator=TPUAccelerator())
    assert trainer(strategy=strategy, devices=[3]).strategy.root_device == engine.device(3)
    strategy.teardown()
    assert not [warning for warning in recwarn if "not used" in str(warning.message)]


@pytest.mark.parametrize(
    ("host", "message"),
    [
        ({"chips": 0}, "no TPU chip is attached.*Unset PJRT_DEVICE"),
        ({"chips": 4, "libtpu": False}, "libtpu is missing.*tpu` extra"),
        ({"chips": 4, "selected": "CPU"}, "PJRT_DEVICE='CPU'.*set PJRT_DEVICE"),
    ],
)
def test_a_tpu_that_cannot_start_names_the_fix(attach_tpu, host, message):
    attach_tpu(kind="v4-8", **host)
    with pytest.raises(RuntimeError, match=message):
        TPUAccelerator().setup_device(torch.device(DEVICE, 0))


@pytest.mark.parametrize("count", [2, 32])
@pytest.mark.engine("torch_xla")
def test_any_pjrt_plugin_is_counted(unstarted, monkeypatch, count):
    from torch_xla.experimental import plugins

    class Plugin(plugins.DevicePlugin):
        def physical_chip_count(self):
            return count

    monkeypatch.setitem(plugins._plugin_registry, "NEURON", Plugin())
    monkeypatch.setenv("PJRT_DEVICE", "NEURON")
    assert (XLAAccelerator.parse_devices("auto"), TPUAccelerator.is_available()) == (count, False)


@pytest.mark.engine("torch_xla")
def test_a_probe_that_fails_counts_nothing(unstarted, monkeypatch):
    monkeypatch.setenv("CPU_NUM_DEVICES", "many")
    assert not XLAAccelerator.is_available()


@pytest.mark.engine("torch_xla")
def test_the_metadata_host_is_not_asked():
    in_new_process(
        """
        import os, socket, requests
        asked = []

        def intercept(*args, **kwargs):
            asked.append(args)
            raise requests.HTTPError("intercepted")

        requests.get = socket.getaddrinfo = socket.create_connection = intercept
        import lightning as L, harness, sparkgap
        from torch_xla._internal import tpu

        try:
            tpu.version()
        except OSError:
            assert "metadata" in asked.pop()[0]  # Unguarded, the probe does ask.
        else:
            raise AssertionError("the guard has nothing to prevent")

        harness.trainer(limit_train_batches=1).fit(harness.Net())
        L.Trainer(accelerator="cpu")
        assert not sparkgap.TPUAccelerator.is_available() and asked == []
        """,
        TPU_SKIP_MDS_QUERY=None,
        TPU_ACCELERATOR_TYPE=None,
    )


@pytest.mark.engine("torch_xla")
def test_the_metadata_variables_are_left_alone_on_a_tpu(attach_tpu, monkeypatch):
    import os

    attach_tpu(4, "v4-8")
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY")
    XLAAccelerator()  # Loads the backend, and asks nothing.
    assert "TPU_SKIP_MDS_QUERY" not in os.environ


def test_registers_under_its_name():
    registry = _AcceleratorRegistry()
    for accelerator in (XLAAccelerator, TPUAccelerator, XLAAccelerator):
        accelerator.register_accelerators(registry)
    assert (type(registry.get("xla")), type(registry.get("tpu"))) == (XLAAccelerator, TPUAccelerator)


@pytest.mark.parametrize("device", [lambda _: 0, lambda kit: str(kit.device()), lambda kit: kit.device()])
def test_stats_of_a_chip(engine, monkeypatch, device):
    XLAAccelerator().setup_device(engine.device())
    engine.give_memory(monkeypatch, 3 * 2**20, 5 * 2**20, 16 * 2**30)
    stats = XLAAccelerator().get_device_stats(device(engine))
    assert stats.pop("compile count") >= 0
    assert stats == {
        "avg. free memory (MB)": 16381,
        "avg. peak memory (MB)": 5,
        "memory in use (MB)": 3,
        "memory limit (MB)": 16384,
        "host memory figures": 0,
    }


def test_stats_on_the_cpu_backend_are_the_hosts_and_say_so():
    monitored = trainer(callbacks=[L.pytorch.callbacks.DeviceStatsMonitor()], limit_train_batches=3)
    with pytest.warns(UserWarning, match="these are the host's") as caught:
        monitored.fit(Net())
    assert sum("host's" in str(warning.message) for warning in caught) == 1
    row = next(row for row in reversed(monitored.logger.rows) if any("memory" in key for key in row))
    stats = {key.partition("/")[2]: value for key, value in row.items()}
    assert stats["memory limit (MB)"] == pytest.approx(psutil.virtual_memory().total / 2**20)
    assert stats["memory in use (MB)"] == pytest.approx(psutil.Process().memory_info().rss / 2**20, rel=0.2)
    assert stats["memory in use (MB)"] <= stats["avg. peak memory (MB)"] < stats["memory limit (MB)"]
    assert stats["host memory figures"] == 1 and stats["compile count"] >= 1


def test_the_accelerator_alone_never_trains_on_the_cpu():
    with pytest.raises(MisconfigurationException, match=r"strategy's is 'cpu'.*SingleDeviceXLAStrategy\(\)"):
        fit(Net, accelerator=XLAAccelerator())


@pytest.mark.parametrize(
    "name", ["XLA_USE_BF16", "XLA_DOWNCAST_BF16", "XLA_USE_32BIT_LONG", "XLA_DISABLE_FUNCTIONALIZATION"]
)
@pytest.mark.engine("torch_xla")
def test_switches_that_change_results_are_refused(monkeypatch, name):
    XLAAccelerator()
    monkeypatch.setenv(name, "1")
    with pytest.raises(RuntimeError, match=f"{name}='1'.*Unset it"):
        SingleDeviceXLAStrategy()


def test_one_device_of_several():
    in_new_process(
        """
        import engine_kits, pytest, torch, sparkgap
        from harness import Evaluated, matches_cpu, fit, assert_same

        assert sparkgap.XLAAccelerator.auto_device_count() == 4

        (engine,) = engine_kits.installed()

        class Placed(Evaluated):
            def on_train_batch_end(self, outputs, batch, batch_idx):
                state = self.trainer.optimizers[0].state[self.net[0].weight]
                tensors = (outputs["loss"], batch[0], self.net[0].weight, self.net[0].weight.grad, state["exp_avg"])
                self.devices = self.device.type != "cpu" and engine.indices(tensors)

        expected = fit(Placed, "cpu").observed()
        for device, devices, index in ((None, [2], 2), (None, "auto", 0), ("xla:3", "auto", 3), (None, " 1, ", 1)):
            run = fit(Placed, strategy=sparkgap.SingleDeviceXLAStrategy(device, replay="require"), devices=devices)
            assert run.module.devices == {index}, run.module.devices
            assert_same(run.observed(), expected, 2e-5)
        with pytest.raises(ValueError, match="devices=3 cannot be used: this host has 4 XLA devices"):
            fit(Placed, devices=3)
        with pytest.raises(Exception, match=r"device=3, which contradicts devices=.2."):
            fit(Placed, strategy=sparkgap.SingleDeviceXLAStrategy(3), devices=[2])
        """,
        CPU_NUM_DEVICES="4",
    )


@pytest.mark.parametrize(("chosen", "seen"), [(None, "0"), ("1", "1")])
@pytest.mark.engine("torch_xla")
def test_the_cpu_client_is_synchronous_unless_the_user_chose_and_no_child_inherits_that(monkeypatch, chosen, seen):
    import torch_xla

    from sparkgap.engines.torch_xla.engine import XLAEngine

    name, devices, at_start = "PJRT_CPU_ASYNC_CLIENT", torch_xla.devices(), []
    monkeypatch.delenv(name, raising=False)
    if chosen:
        monkeypatch.setenv(name, chosen)
    monkeypatch.setattr(torch_xla, "devices", lambda: at_start.append(os.environ.get(name)) or devices)
    XLAEngine(0)
    assert at_start == [seen]
    assert os.environ.get(name) == chosen
