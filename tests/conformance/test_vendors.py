"""What sparkgap asks of Gaudi and TorchTPU, as their stand-ins record it."""

import json
import os

import lightning as L
import pytest
import torch
from harness import Evaluated, Net, fit, in_new_process, python, trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException

import sparkgap
import sparkgap.fabric

both = pytest.mark.stand_in("hpu", "torch_tpu")
gaudi, torch_tpu = pytest.mark.stand_in("hpu"), pytest.mark.stand_in("torch_tpu")


@gaudi
@pytest.mark.parametrize(
    ("visible", "devices", "parsed"),
    [
        *((None, devices, 4) for devices in (4, "4", -1, "-1", "auto", " auto ")),
        (None, 3, 3),
        (None, [3, 1], [3, 1]),
        (None, " 2, 0", [2, 0]),
        (None, "2,", [2]),
        ("5,7", "auto", 2),
        ("5,7", [7], [7]),
        *((None, devices, None) for devices in (0, 5, -2, True, 1.0, "x", "1,,2", [], [4], [1, 1], [True], None)),
        ("5,7", 3, None),
        ("5,7", [0], None),
    ],
)
def test_devices_on_gaudi(monkeypatch, visible, devices, parsed):
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", visible or "")
    if parsed is not None:
        assert sparkgap.HPUAccelerator.parse_devices(devices) == parsed
        return
    with pytest.raises(ValueError, match=r"cannot be used.*modules \[" + ("5, 7" if visible else "0, 1, 2, 3")):
        sparkgap.HPUAccelerator.parse_devices(devices)


@gaudi
def test_a_broken_list_of_modules_is_named(monkeypatch):
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "0;1")
    assert not sparkgap.HPUAccelerator.is_available()
    with pytest.raises(RuntimeError, match="HABANA_VISIBLE_MODULES='0;1' is not valid"):
        sparkgap.SingleHPUStrategy()


@gaudi
def test_gaudis_figures_and_name():
    accelerator, before = sparkgap.HPUAccelerator(), sparkgap.HPUAccelerator().get_device_stats("hpu")
    held = torch.empty(1000, device="hpu")
    stats = accelerator.get_device_stats(held.device)
    assert stats["NumAllocs"] == before["NumAllocs"] + 1 and accelerator.get_device_name() == "GAUDI2"
    assert set(stats) == {
        *("Limit", "InUse", "MaxInUse", "NumAllocs", "NumFrees", "ActiveAllocs", "MaxAllocSize"),
        *("TotalSystemAllocs", "TotalSystemFrees", "TotalActiveAllocs"),
    }
    with pytest.raises(RuntimeError, match=r"already holds a card.*HLS_MODULE_ID=2"):
        trainer(strategy=sparkgap.SingleHPUStrategy(), devices=[2]).fit(Net())


@gaudi
def test_lazy_mode():
    in_new_process(
        """
        import lightning as L, pytest, torch, sparkgap, sparkgap.fabric
        from harness import Evaluated, assert_same, fit
        from stand_in import events

        L.seed_everything(3)  # The vendor's library is not loaded yet.
        fabric = L.Fabric(strategy=sparkgap.fabric.SingleHPUStrategy(), devices=1)
        fabric.launch()
        assert events == ["claim:5"]
        assert torch.equal(torch.rand(4, device="hpu").cpu(), torch.rand(4, generator=torch.Generator().manual_seed(3)))
        net = torch.nn.Linear(2, 2)
        net, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters()))
        optimizer.register_step_pre_hook(lambda *_: events.append("update"))
        events.clear()
        net(torch.ones(2, device="hpu")).sum().backward()
        optimizer.step()
        assert events == ["mark_step", "mark_step", "update", "mark_step"]

        class Noting(Evaluated):
            on_before_backward = lambda *_: events.append("backward")
            on_before_optimizer_step = lambda *_: events.append("update")
            on_train_batch_end = lambda *_: events.append("end")
            on_validation_batch_start = lambda *_: events.append("validate")
            on_validation_batch_end = lambda *_: events.append("end")

        flags = {"limit_train_batches": 2, "limit_val_batches": 1, "accumulate_grad_batches": 2}
        flags["num_sanity_val_steps"] = 0
        expected = fit(Evaluated, "cpu", **flags).observed()
        events.clear()
        assert_same(fit(Noting, strategy=sparkgap.SingleHPUStrategy(), devices=1, **flags).observed(), expected, 1e-6)
        assert " ".join(events).startswith(
            "backward mark_step end backward mark_step update mark_step end validate mark_step end"
        ), events
        for name in ("compile", "replay"):
            with pytest.raises(Exception, match=f"{name}=True needs Gaudi's eager mode"):
                sparkgap.SingleHPUStrategy(**{name: True})
        with pytest.raises(Exception, match="HPUFSDPStrategy needs Gaudi's eager mode"):
            sparkgap.HPUFSDPStrategy()
        """,
        PT_HPU_LAZY_MODE="1",
        HABANA_VISIBLE_MODULES="5,7",
    )


@both
def test_compile_uses_the_vendors_backend(backend):
    from stand_in import events

    torch.compiler.reset()
    for compile in (False, True):
        events.clear()
        fit(Evaluated, strategy=backend.strategy(sparkgap, compile=compile), devices=1)
        assert ("compile" in events) == compile
    events.clear()
    fabric = L.Fabric(strategy=backend.strategy(sparkgap.fabric, compile=True), devices=1)
    fabric.setup(Net().net)(torch.ones(16, device=fabric.device))
    assert events == ["compile"]


@both
@pytest.mark.parametrize("refine", ["", "1"])
def test_the_compiler_gets_symbolic_sizes_only_where_it_takes_them(backend, monkeypatch, refine):
    from stand_in import events

    monkeypatch.setenv("PT_HPU_ENABLE_REFINE_DYNAMIC_SHAPES", refine)
    torch.compiler.reset()
    fabric = L.Fabric(strategy=backend.strategy(sparkgap.fabric, compile=True), devices=1)
    net = fabric.setup(Net().net)
    events.clear()
    for rows in (2, 3):
        net(torch.ones(rows, 16, device=fabric.device))
    assert events == ["compile", "compile dynamic" if refine and backend.name == "hpu" else "compile"]


@torch_tpu
@pytest.mark.parametrize(("topology", "found"), [("", "it is not set"), ("2,2,1", "'2,2,1' describes one host")])
def test_several_hosts_need_the_shape_of_the_slice(monkeypatch, topology, found):
    monkeypatch.setattr(os, "environ", {**os.environ, "TPU_WORKER_HOSTNAMES": "localhost,localhost"})
    os.environ.update({"TORCH_TPU_TOPOLOGY": topology} if topology else {})
    with pytest.raises(ValueError, match=f"num_nodes=2 needs .* TORCH_TPU_TOPOLOGY, and {found}"):
        trainer(strategy=sparkgap.TorchTPUDDPStrategy(), devices=4, num_nodes=2).fit(Net())


@torch_tpu
def test_fusing_is_advised_unless_the_user_has_chosen(monkeypatch, caplog):
    for is_advised in (True, False):
        caplog.clear()
        trainer(strategy=sparkgap.SingleTorchTPUStrategy(), devices=1, limit_train_batches=1).fit(Net())
        assert ("set TORCH_TPU_DEFER_AND_FUSE=1" in caplog.text) == is_advised
        monkeypatch.setenv("TORCH_TPU_DEFER_AND_FUSE", "0")


@both
def test_what_would_go_wrong_is_refused(backend):
    single, ddp = getattr(sparkgap, backend.single), getattr(sparkgap, backend.ddp)
    for make in (lambda: single("cpu"), lambda: ddp(parallel_devices=[torch.device("cpu")])):
        with pytest.raises(MisconfigurationException, match=f"type '{backend.device_type}', and got 'cpu'"):
            make()
    with pytest.raises(MisconfigurationException, match="whose index is 0"):
        single(1)
    with pytest.raises(ValueError, match="start_method='fork' cannot"):
        ddp(start_method="fork")
    with pytest.raises(TypeError, match="MixedPrecision for 'cuda'"):
        single(precision_plugin=L.pytorch.plugins.MixedPrecision("bf16-mixed", "cuda"))
    with pytest.warns(UserWarning, match="Only .*:0 of the 4"):
        trainer(strategy=single())


@torch_tpu
def test_what_torch_tpu_cannot_do_is_named(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with pytest.raises(ValueError, match=r"devices=\[1\] cannot be used"):
        trainer(strategy=sparkgap.SingleTorchTPUStrategy(), devices=[1])
    with pytest.raises(ValueError, match=r"devices=3 cannot be used.*no such topology"):
        trainer(strategy=sparkgap.TorchTPUDDPStrategy(), devices=3).fit(Net())
    monkeypatch.setattr(torch, "get_float32_matmul_precision", lambda: "medium")
    with pytest.warns(UserWarning, match=r"less exact.*set_float32_matmul_precision\('highest'\)"):
        trainer(strategy=sparkgap.SingleTorchTPUStrategy(), devices=1).fit(Net())


@both
def test_register_chooses_without_claiming(backend):
    in_new_process(f"""
        import lightning as L, lightning_fabric, pytorch_lightning, pytest, stand_in
        import sparkgap, sparkgap.fabric, sparkgap.standalone, sparkgap.standalone.fabric

        sparkgap.register()
        name = "tpu" if {backend.name!r} == "torch_tpu" else "hpu"
        for front_end, ours in (
            (L.Trainer, sparkgap),
            (L.Fabric, sparkgap.fabric),
            (pytorch_lightning.Trainer, sparkgap.standalone),
            (lightning_fabric.Fabric, sparkgap.standalone.fabric),
        ):
            single, ddp = ours.{backend.single}, ours.{backend.ddp}
            for options, expected in (
                (dict(), ddp),
                (dict(devices=1), single),
                (dict(accelerator=name, devices=1), single),
                (dict(accelerator={backend.name!r}, devices=2), ddp),
                (dict(accelerator=name, devices=1, num_nodes=2), ddp),
                (dict(strategy=single.strategy_name, devices=1), single),
                (dict(strategy=ddp.strategy_name), ddp),
                (dict(strategy="{backend.name}_fsdp"), ours.{backend.fsdp}),
                (dict(strategy="ddp_find_unused_parameters_true"), ddp),
                (dict(strategy=ours.auto_strategy()), ddp),
            ):
                assert type(front_end(**options).strategy) is expected, options
            assert front_end(accelerator="cpu", strategy="ddp").strategy.root_device.type == "cpu"
            with pytest.raises(ValueError, match="strategy='fsdp' cannot drive"):
                front_end(accelerator=name, strategy="fsdp")
        assert stand_in.events == []
    """)


@both
def test_without_a_card_or_chip(backend):
    in_new_process(
        f"""
        import lightning as L, pytest, sparkgap

        accelerator = sparkgap.{backend.accelerator}()
        assert (accelerator.is_available(), accelerator.auto_device_count()) == (False, 0)
        assert (accelerator.get_device_name(), accelerator.get_device_stats(0)) == ("", {{}})
        sparkgap.register()
        assert L.Trainer().strategy.root_device.type == "cpu" and sparkgap.auto_strategy() == "auto"
        with pytest.raises(RuntimeError, match="finds no .* on this host"):
            L.Trainer(accelerator={backend.name!r})
        """,
        STAND_IN_DEVICES="0",
    )


@both
def test_devices_and_doctor(backend, capsys):
    from sparkgap.cli import main

    assert main(["devices", "--json"]) == 0
    (found,) = [row for row in json.loads(capsys.readouterr().out) if row["name"] == backend.name]
    assert (found["usable"], found["count"], found["memory_bytes"]) == (True, 4, 2**34)
    report = python("-m", "sparkgap", "doctor", STAND_IN_DEVICES="2").stdout
    assert f"Checks on {backend.name}" in report and "All checks passed" in report
    for name in ("32-true, compiled", "32-true, replayed", "ddp, replayed, on 2 devices", "fsdp, on 2 devices"):
        assert f"ok      {name}" in report
