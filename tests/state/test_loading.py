"""A checkpoint that cannot be used is named with a remedy, and the user's own plug-in takes part."""

import copy
import os
from importlib import import_module
from pathlib import Path

import lightning as L
import pytest
import torch
from harness import QUIET, Net, assert_same, fit, in_new_process, loader
from torch import nn

import sparkgap.fabric
from sparkgap import XLACheckpointIO
from sparkgap.cluster.hosts import Hosts
from sparkgap.state import optimizer_state, random_state, sharded_checkpoint

FIXTURES = Path(__file__).parents[1] / "fixtures"
xla = pytest.mark.xla


def first_state(checkpoint):
    return checkpoint["optimizer_states"][0]["state"][0]


DAMAGE = {
    "shape": (lambda c: first_state(c).update(exp_avg=torch.zeros(16)), r"'exp_avg' of parameter 0 is \(16,\)"),
    "name": (lambda c: first_state(c).pop("exp_avg_sq"), "parameter 0 has no 'exp_avg_sq'"),
    "count": (lambda c: c["optimizer_states"][0]["param_groups"][0]["params"].pop(), "match the size"),
    "entry": (lambda c: c["sparkgap"].pop("numpy"), "'numpy' is missing"),
}


@xla
@pytest.mark.parametrize("name", DAMAGE)
def test_trainer_and_fabric_name_the_file(name):
    damage, reason = DAMAGE[name]
    fit(Net, "cpu", limit_train_batches=1).trainer.save_checkpoint("bad.ckpt")
    checkpoint = {**torch.load("bad.ckpt"), "sparkgap": torch.load(FIXTURES / "version_1.ckpt")["sparkgap"]}
    damage(checkpoint)
    torch.save({**checkpoint, "optimizer": checkpoint["optimizer_states"][0]}, "bad.ckpt")
    message = rf"'bad\.ckpt' .*{reason}.*[Rr]esume"
    with pytest.raises(ValueError, match=message):
        fit(Net, ckpt_path="bad.ckpt", max_epochs=2)
    fabric, module = L.Fabric(strategy=sparkgap.fabric.SingleDeviceXLAStrategy()), Net()
    _, optimizer = fabric.setup(module, module.configure_optimizers())
    try:
        with pytest.raises(ValueError, match=message):
            fabric.load("bad.ckpt", {"optimizer": optimizer})
        assert not optimizer.state and "load_state_dict" not in vars(optimizer.optimizer)
    finally:
        fabric.strategy.teardown()


class LowRank(torch.optim.Adam):
    def step(self, closure):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter] = {"step": torch.tensor(1.0), "exp_avg": torch.zeros(1)}


def stepped(kind, rows=3):
    net = nn.Linear(4, rows, bias=kind.__name__ != "Muon")
    optimizer = kind(net.parameters(), **({"momentum": 0.9} if kind is torch.optim.SGD else {}))

    def closure():
        optimizer.zero_grad()
        (loss := net(torch.ones(4)).square().sum()).backward()
        for parameter in net.parameters() if kind is torch.optim.SparseAdam else ():
            parameter.grad = parameter.grad.to_sparse()
        return loss

    optimizer.step(closure)
    return optimizer


def load(optimizer, source):
    with optimizer_state.checking([optimizer], "a.ckpt"):
        optimizer.load_state_dict(source.state_dict())


OF_TORCH = [kind for kind in vars(torch.optim).values() if torch.optim.Optimizer in getattr(kind, "__mro__", ())[1:]]


@pytest.mark.parametrize("kind", OF_TORCH)
def test_each_of_torchs_optimizers_takes_its_own_state_and_no_other(kind):
    optimizer, source = stepped(kind), stepped(kind)
    for _ in range(2):
        load(optimizer, source)
    assert_same(optimizer.state_dict()["state"], source.state_dict()["state"])
    for other in (stepped(kind, rows=1), stepped(torch.optim.Adam if kind is torch.optim.SGD else torch.optim.SGD)):
        with pytest.raises(ValueError, match=rf"'a\.ckpt' does not fit this {kind.__name__}"):
            load(optimizer, other)


def test_another_step_may_keep_any_shape_and_a_hook_may_make_state_fit():
    load(optimizer := stepped(LowRank), stepped(LowRank))
    assert [state["exp_avg"].shape for state in optimizer.state.values()] == [(1,), (1,)]
    optimizer = stepped(torch.optim.Adam)
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: {**saved, "state": {}})
    load(optimizer, stepped(torch.optim.Adam, rows=1))
    assert not optimizer.state


def test_every_damaged_form_of_our_entry_is_named():
    whole = {**torch.load(FIXTURES / "version_1.ckpt")["sparkgap"], "devices": {"hpu": torch.zeros(1)}}
    junk = ("text", -1, torch.zeros(3), [None], {"hpu": None})
    damaged = [*junk, {}, {**whole, "torch": whole["torch"][:100]}, {**whole, "python": [3, [1, 2], None]}]
    damaged += [{**whole, name: value} for name in (*whole, "ranks") for value in (None, *junk)]
    damaged += [{key: whole[key] for key in whole if key != name} for name in whole.keys() - {"devices"}]
    for entry in (*damaged, *({**whole, "ranks": [whole, entry]} for entry in damaged)):
        with pytest.raises(ValueError, match=r"entry of 'a\.ckpt' is damaged.*delete that key"):
            random_state.read({"sparkgap": entry}, 0, 2, "a.ckpt", needs_position=True)
    assert random_state.read({"sparkgap": {**whole, "ranks": [copy.copy(whole), whole]}}, 1, 2) is whole


@pytest.mark.parametrize("path", ["a.ckpt", "memory://loading/a.ckpt"])
def test_load_from_checkpoint_reads_a_sharded_directory(path):
    checkpoint = XLACheckpointIO().load_checkpoint(FIXTURES / "sharded-1.ckpt")
    sharded_checkpoint.save(checkpoint, path, None, Hosts())
    assert_same(Net.load_from_checkpoint(path).state_dict(), checkpoint["state_dict"])
    with pytest.raises(RuntimeError, match="copy out of meta tensor"):  # As for one file.
        Net.load_from_checkpoint(path, map_location="meta")


def test_load_from_checkpoint_keeps_lightnings_errors_and_names_a_damaged_directory():
    with pytest.raises(IsADirectoryError):
        Net.load_from_checkpoint(".")
    sharded_checkpoint.save({"value": torch.ones(2)}, "a.ckpt", None, Hosts())
    assert "sparkgap.register()" in Path("a.ckpt/HOW-TO-LOAD.txt").read_text()
    os.remove("a.ckpt/__0_0.distcp")
    with pytest.raises(RuntimeError, match=r"'a\.ckpt' is not a whole sharded checkpoint"):
        Net.load_from_checkpoint("a.ckpt")


def test_it_takes_register_and_not_the_import():
    in_new_process(f"""
        import lightning.pytorch, pytorch_lightning, pytest, sparkgap

        def load(package):
            package.LightningDataModule.load_from_checkpoint({str(FIXTURES / "sharded-1.ckpt")!r})

        for package in (lightning.pytorch, pytorch_lightning):
            pytest.raises(IsADirectoryError, load, package)
        sparkgap.register()
        load(lightning.pytorch), load(pytorch_lightning)
    """)


@xla
@pytest.mark.parametrize(
    ("binding", "name"),
    [
        ("sparkgap", "lightning.pytorch"),
        ("sparkgap.fabric", "lightning.fabric"),
        ("sparkgap.standalone", "pytorch_lightning"),
        ("sparkgap.standalone.fabric", "lightning_fabric"),
    ],
)
def test_a_subclass_of_torch_checkpoint_io_is_used_and_gets_cpu_tensors(binding, name):
    package, make, seen = import_module(name), import_module(binding).SingleDeviceXLAStrategy, []

    class Own(package.plugins.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            seen.append({checkpoint["state_dict"]["net.weight"].device.type, checkpoint["kept"].device.type})
            super().save_checkpoint(checkpoint, path)

        def load_checkpoint(self, path, **options):
            seen.append("load")
            return super().load_checkpoint(path, **options)

    class Module(getattr(package, "LightningModule", nn.Module)):
        configure_optimizers = Net.configure_optimizers

        def training_step(self, batch):
            return self.net(batch[0]).sum()

        def on_train_start(self):
            self.kept = torch.ones(2, device=self.device)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["kept"] = self.kept

    module = Module()
    module.net = nn.Linear(16, 1)
    if "fabric" in name:
        front = package.Fabric(strategy=make(), plugins=[Own()])
        state = {"state_dict": front.setup(module), "kept": torch.ones(2, device=front.device)}
        front.save("a.ckpt", state)
        front.load("a.ckpt", state)
        front.strategy.teardown()
    else:
        front = package.Trainer(strategy=make(), plugins=[Own()], max_epochs=1, **QUIET)
        front.fit(module, loader(1))
        front.save_checkpoint("a.ckpt")  # The run has ended, and `kept` is still on the device.
        front.fit(module, loader(1), ckpt_path="a.ckpt")
    assert seen == [{"cpu"}, "load"]
    assert front.strategy.load_checkpoint(FIXTURES / "sharded-1.ckpt")["global_step"] == 2 and len(seen) == 2

    class Other(package.plugins.CheckpointIO):
        save_checkpoint = load_checkpoint = remove_checkpoint = None

    stock_for_xla = object.__new__(package.plugins.XLACheckpointIO)  # Its __init__ needs torch_xla.
    for foreign in (Other(), package.plugins.TorchCheckpointIO(), stock_for_xla):
        with pytest.raises(TypeError, match="can only work with the `XLACheckpointIO`"):
            make(checkpoint_io=foreign)
