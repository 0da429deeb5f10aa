"""One implementation behind Lightning's four packages."""

import pickle
import sys
from importlib import import_module
from itertools import permutations
from pathlib import Path

import pytest
import pytorch_lightning as pl
from harness import QUIET, Net, assert_same, fit
from lightning.pytorch.cli import LightningCLI

import sparkgap
import sparkgap.standalone

BINDINGS = {
    "sparkgap": ("lightning.pytorch", "Trainer"),
    "sparkgap.fabric": ("lightning.fabric", "Fabric"),
    "sparkgap.standalone": ("pytorch_lightning", "Trainer"),
    "sparkgap.standalone.fabric": ("lightning_fabric", "Fabric"),
}


def front_end(binding):
    package, name = BINDINGS[binding]
    return getattr(import_module(package), name)


@pytest.mark.parametrize("binding", BINDINGS)
def test_each_has_every_name_on_its_own_bases(binding):
    ours, package = import_module(binding), import_module(BINDINGS[binding][0])
    assert set(sparkgap.__all__) <= set(ours.__all__) <= set(dir(ours))
    assert ours.register is sparkgap.register and ours.auto_strategy() == "auto"
    assert issubclass(ours.SingleDeviceXLAStrategy, package.strategies.SingleDeviceStrategy)
    assert issubclass(ours.TPUAccelerator, package.accelerators.Accelerator)
    assert issubclass(ours.XLAPrecision, package.plugins.Precision)
    assert issubclass(ours.XLACheckpointIO, package.plugins.CheckpointIO)


@pytest.mark.xla
@pytest.mark.parametrize("binding", BINDINGS)
def test_strategies_pickle(binding):
    ours = import_module(binding)
    configured = front_end(binding)(strategy=ours.SingleDeviceXLAStrategy(replay=False), precision="bf16-mixed")
    copied = pickle.loads(pickle.dumps(configured.strategy))
    plugin = copied.precision if "fabric" in binding else copied.precision_plugin
    assert (type(copied), copied.replay, plugin.precision) == (ours.SingleDeviceXLAStrategy, False, "bf16-mixed")


@pytest.mark.xla
@pytest.mark.parametrize(("wrong", "right"), list(permutations(BINDINGS, 2)))
def test_mixing_names_the_right_import(wrong, right):
    with pytest.raises(ValueError, match=f"from {right} import SingleDeviceXLAStrategy"):
        front_end(right)(strategy=import_module(wrong).SingleDeviceXLAStrategy())
    with pytest.raises(Exception, match=f"from {right} import XLAPrecision"):
        front_end(right)(
            strategy=import_module(right).SingleDeviceXLAStrategy(), plugins=[import_module(wrong).XLAPrecision()]
        )
    if ("standalone" in wrong) != ("standalone" in right):
        with pytest.raises(ValueError, match=f"from {right} import XLAAccelerator"):
            front_end(right)(accelerator=import_module(wrong).XLAAccelerator())


@pytest.mark.xla
def test_pytorch_lightning_is_replayed():
    class Standalone(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net.build(self)

        loss, training_step = Net.loss, Net.training_step
        configure_optimizers, train_dataloader = Net.configure_optimizers, Net.train_dataloader

    pl.seed_everything(0)
    module, strategy = Standalone(), sparkgap.standalone.SingleDeviceXLAStrategy(replay="require")
    pl.Trainer(strategy=strategy, max_epochs=1, **QUIET).fit(module)
    assert_same(module.state_dict(), fit(Net, "cpu").module.state_dict(), 2e-5)
    assert strategy.report().replayed_steps == 12


@pytest.mark.xla
def test_lightning_cli_reads_and_writes_our_names(monkeypatch):
    Path("run.yaml").write_text("""
trainer:
  max_steps: 3
  precision: bf16-mixed
  logger: false
  strategy:
    class_path: sparkgap.SingleDeviceXLAStrategy
    init_args:
      device: 0
      replay: require
      accelerator: sparkgap.XLAAccelerator
""")
    monkeypatch.setattr(sys, "argv", ["train.py"])
    for config in ("run.yaml", "config.yaml"):  # The second is what the first run saved.
        strategy = LightningCLI(
            Net, args=["fit", "-c", config], save_config_kwargs={"overwrite": True}
        ).trainer.strategy
        assert (strategy.report().replayed_steps, strategy.precision_plugin.precision) == (3, "bf16-mixed")
    assert "class_path: sparkgap.SingleDeviceXLAStrategy" in Path("config.yaml").read_text()
