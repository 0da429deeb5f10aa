"""`register()` changes the process for good, so each test has its own."""

import pytest
from harness import in_new_process

pytestmark = pytest.mark.xla


def test_lightnings_own_spelling():
    in_new_process(
        """
        import engine_kits, lightning as L, pytest, torch, sparkgap, sparkgap.fabric
        from harness import Net, assert_same, fit

        sparkgap.register()
        sparkgap.register()
        for front_end, ours in ((L.Trainer, sparkgap), (L.Fabric, sparkgap.fabric)):
            for options, index in (
                ({"accelerator": "xla", "devices": 1}, 0),
                ({"accelerator": "xla", "devices": [2]}, 2),
                ({"strategy": "single_xla", "devices": "3,"}, 3),
                ({"accelerator": "xla", "strategy": "single_xla", "devices": 1}, 0),
                ({"accelerator": sparkgap.XLAAccelerator(), "devices": 1}, 0),
                ({"accelerator": "xla", "strategy": ours.SingleDeviceXLAStrategy(1)}, 1),
            ):
                made = front_end(**options)
                assert type(made.strategy) is ours.SingleDeviceXLAStrategy, options
                assert (type(made.accelerator), made.strategy._topology.position) == (sparkgap.XLAAccelerator, index)
                assert made.strategy.root_device == engine_kits.installed()[0].device(index)
            for options, sharding in (
                ({"accelerator": "xla"}, "data"),
                ({"accelerator": "xla", "devices": 4}, "data"),
                ({"strategy": "xla"}, "data"),
                ({"accelerator": "xla", "strategy": "xla_fsdp", "devices": -1}, "fsdp"),
            ):
                made = front_end(**options).strategy
                assert (type(made), made.sharding) == (ours.XLAStrategy, sharding), options
            for options in ({}, {"accelerator": "cpu"}, {"accelerator": "cpu", "devices": 2, "strategy": "ddp"}):
                made = front_end(**options)
                assert type(made.strategy).__module__.startswith("lightning.")
                assert made.strategy.root_device.type == "cpu"
            with pytest.raises(RuntimeError, match="No TPU chip is attached"):
                front_end(accelerator="tpu")
            with pytest.raises(ValueError, match="strategy='ddp' cannot drive.*'single_xla'"):
                front_end(accelerator="xla", strategy="ddp")
            with pytest.raises(TypeError, match="cannot run on.*CPUAccelerator"):
                front_end(accelerator="cpu", strategy="single_xla")

        expected = fit(Net, "cpu").observed()
        assert_same(fit(Net, accelerator="xla", devices=1).observed(), expected, 2e-5)
        with pytest.warns(UserWarning, match="Only (xla|jax):0 of the 4 XLA devices will be used"):
            run = fit(Net, strategy="single_xla", devices=-1)
        assert_same(run.observed(), expected, 2e-5)
        assert run.steps == (12, 0)
        if run.report.engine == "torch_xla":
            with pytest.raises(RuntimeError, match="has used a single XLA device.*start a new process"):
                fit(Net, accelerator="xla", devices=4)
        else:
            assert fit(Net, accelerator="xla", devices=4).steps == (3, 0)
        """,
        CPU_NUM_DEVICES="4",
    )


def test_auto_picks_a_chip_in_packages_that_are_imported_later():
    in_new_process(
        """
        import sys, sparkgap
        sparkgap.register()
        assert "torch" not in sys.modules

        import engine_kits, pytest
        (engine,), patch = engine_kits.installed(), pytest.MonkeyPatch()
        engine.attach(patch, 1, "v6e-1")
        engine.unstart(patch)

        import lightning_fabric, pytorch_lightning
        import sparkgap.fabric, sparkgap.standalone.fabric
        import lightning

        for front_end, ours in (
            (lightning.Trainer, sparkgap),
            (lightning.Fabric, sparkgap.fabric),
            (pytorch_lightning.Trainer, sparkgap.standalone),
            (lightning_fabric.Fabric, sparkgap.standalone.fabric),
        ):
            for options in ({}, {"accelerator": "tpu", "devices": 1}, {"strategy": ours.auto_strategy()}):
                made = front_end(**options)
                assert type(made.strategy) is ours.SingleDeviceXLAStrategy
                assert type(made.accelerator) is ours.TPUAccelerator
            assert front_end(accelerator="cpu").strategy.root_device.type == "cpu"
        engine.attach(patch, 4, "v6e-4")
        for options in ({}, {"accelerator": "tpu", "devices": 4}, {"strategy": sparkgap.auto_strategy()}):
            assert type(lightning.Trainer(**options).strategy) is sparkgap.XLAStrategy
        """,
        PJRT_DEVICE="TPU",
        TPU_ACCELERATOR_TYPE="v6e-1",
    )
