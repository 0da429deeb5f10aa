"""Libraries that build the Trainer themselves, and pass their own flags beside the user's strategy."""

import lightning as L
import pytest
import torch
from harness import Net, assert_same, fit, in_new_process
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector

import sparkgap
import sparkgap.fabric

pytestmark = pytest.mark.xla


def resolved(**flags):
    """Ask Lightning what the flags mean on this host, and expect a device's name, as scvi-tools does."""
    connector = _AcceleratorConnector(**flags)
    torch.device(f"{connector._accelerator_flag}:0")
    return {"accelerator": connector._accelerator_flag, "devices": connector._devices_flag}


@pytest.mark.parametrize("devices", ["auto", 1, [0]])
@pytest.mark.parametrize("accelerator", ["auto", "xla"])
def test_flags_that_agree_with_the_strategy(accelerator, devices):
    run = fit(Net, strategy=sparkgap.SingleDeviceXLAStrategy(), accelerator=accelerator, devices=devices)
    assert (run.steps, run.warnings) == ((12, 0), [])
    assert (
        torch.device(run.trainer._accelerator_connector._accelerator_flag).type == run.trainer.strategy.root_device.type
    )


def test_the_strategy_wins_over_what_auto_has_become_and_says_so():
    flags = resolved(accelerator="auto", devices="auto")
    run = fit(Net, strategy=sparkgap.SingleDeviceXLAStrategy(), **flags)
    assert_same(run.observed(), fit(Net, "cpu").observed(), 2e-5)
    assert run.steps == (12, 0)
    with pytest.warns(
        UserWarning, match="accelerator='cpu' has no effect: SingleDeviceXLAStrategy runs on '(xla|jax)'"
    ):
        fabric = L.Fabric(strategy=sparkgap.fabric.SingleDeviceXLAStrategy(), **flags)
    assert fabric.device == run.trainer.strategy.root_device


def test_flags_from_the_fabric_command(monkeypatch):
    for name, value in {
        "LT_ACCELERATOR": "xla",
        "LT_DEVICES": "1",
        "LT_PRECISION": "bf16-true",
        "LT_NUM_NODES": "1",
    }.items():
        monkeypatch.setenv(name, value)
    assert L.Fabric(strategy=sparkgap.fabric.SingleDeviceXLAStrategy()).strategy.precision.precision == "bf16-true"


def test_after_register_and_on_all_devices():
    in_new_process(
        """
        import sparkgap
        from harness import Net, fit
        from plugins.test_libraries import resolved

        def check(accelerator, **strategy):
            run = fit(Net, **strategy, **resolved(accelerator=accelerator), limit_train_batches=2)
            assert (type(run.trainer.strategy), run.steps) == (sparkgap.XLAStrategy, (2, 0))

        check("auto", strategy=sparkgap.XLAStrategy())
        sparkgap.register()
        check("auto", strategy=sparkgap.XLAStrategy())
        check("xla", strategy=sparkgap.XLAStrategy())
        check("xla")
        """,
        CPU_NUM_DEVICES="2",
    )
