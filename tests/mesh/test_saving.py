import os
import shutil
from pathlib import Path

import pod
import pytest
import torch
from harness import Net, assert_same, fit, in_new_process
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from meshes import TENSOR_PARALLEL, Shares, on_mesh, sized
from torch import nn

import sparkgap

pytestmark = pytest.mark.xla
SHARDED = {"sharding": "fsdp", "state_dict_type": "sharded"}
SMALL = {"rows": 32, "limit_val_batches": 0}


class Odd(Net):
    """No mesh here divides a dimension of its first weight but the last."""

    def build(self):
        return nn.Sequential(nn.Linear(16, 33), nn.Tanh(), nn.Linear(33, 21), nn.BatchNorm1d(21), nn.Linear(21, 4))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-3)


def saving(model, options, folder="."):
    saver = lambda: [ModelCheckpoint(folder, "first")]  # noqa: E731
    return on_mesh(model, options, callbacks=saver, enable_checkpointing=True, **SMALL)


@pytest.mark.parametrize("options", [{"sharding": "fsdp"}, SHARDED])
def test_a_checkpoint_resumes_on_another_mesh(options):
    saving(Odd, options)
    assert Path("first.ckpt/.metadata").exists() == (options is SHARDED)
    expected, shares = fit(sized(Odd, 16, 32), "cpu", max_epochs=2, limit_val_batches=0), Shares()
    other = {"mesh": TENSOR_PARALLEL["mesh"], "rules": {"net.0.weight": (None, "model")}}
    resumed = on_mesh(Odd, other, ckpt_path="first.ckpt", max_epochs=2, callbacks=lambda: [shares], **SMALL)
    assert_same(resumed.observed()["optimizers"], expected.observed()["optimizers"], 5e-5)
    assert_same(resumed.module.state_dict(), expected.module.state_dict(), 5e-5)
    assert shares.seen == [(0.5,) * 4] * 2
    plugins = [sparkgap.XLACheckpointIO()] if options is SHARDED else []
    on_cpu = fit(sized(Odd, 16, 32), "cpu", ckpt_path="first.ckpt", max_epochs=2, plugins=plugins, limit_val_batches=0)
    assert on_cpu.trainer.global_step == 4


def test_a_resume_with_dropout_equals_the_unbroken_run():
    class Random(Net):
        def build(self):
            return nn.Sequential(nn.Linear(16, 32), nn.Dropout(0.5), nn.Linear(32, 4))

    saving(Random, SHARDED)
    resumed = on_mesh(Random, SHARDED, ckpt_path="first.ckpt", max_epochs=2, seed=7, **SMALL)
    assert_same(resumed.module.state_dict(), on_mesh(Random, SHARDED, max_epochs=2, **SMALL).module.state_dict())


def test_the_first_format_resumes_on_eight_devices():
    fixture = Path(__file__).parents[1] / "fixtures" / "sharded-1.ckpt"
    in_new_process(
        f"""
        import sparkgap
        from harness import Net, assert_same, fit, loader

        class Small(Net):
            size = 2
            def train_dataloader(self):
                return loader(0, self.size, 32, shuffle=True)

        resumed = fit(Small, strategy=sparkgap.XLAStrategy("fsdp"), ckpt_path={str(fixture)!r}, max_epochs=2)
        Small.size = 16
        assert_same(resumed.module.state_dict(), fit(Small, "cpu", max_epochs=2).module.state_dict(), 5e-5)
        assert resumed.trainer.num_devices == 8 and resumed.steps == (2, 0)
        """,
        CPU_NUM_DEVICES="8",
        XLA_USE_SPMD=None,
    )


@pytest.mark.parametrize("folder", [".", "memory://sharded"])
def test_a_failed_write_leaves_the_old_directory(monkeypatch, folder):
    run, path, io = saving(Net, SHARDED, folder), f"{folder}/first.ckpt", sparkgap.XLACheckpointIO()
    before = io.load_checkpoint(path, weights_only=True)
    assert_same(before["state_dict"], run.module.state_dict())
    run.module.net[0].weight.data.zero_()
    with monkeypatch.context() as patch:
        patch.setattr(sparkgap.state.storage, "write_atomically", lambda *_: Path("/").write_text(""))
        with pytest.raises(OSError):
            run.trainer.save_checkpoint(path)
    assert_same(io.load_checkpoint(path, weights_only=True)["state_dict"], before["state_dict"])
    run.trainer.save_checkpoint(path)
    assert not io.load_checkpoint(path, weights_only=True)["state_dict"]["net.0.weight"].any()
    assert not [name for name in os.listdir() if name.startswith(".")]


def test_a_damaged_directory_is_named_and_a_half_moved_one_is_found():
    run, io = saving(Net, SHARDED), sparkgap.XLACheckpointIO()
    shutil.copytree("first.ckpt", ".moved.ckpt.replaced")
    assert_same(io.load_checkpoint("moved.ckpt")["state_dict"], run.module.state_dict())
    for name in sorted({*os.listdir("first.ckpt")} - {"HOW-TO-LOAD.txt"}):
        shutil.copytree("first.ckpt", "cut.ckpt", dirs_exist_ok=True)
        os.truncate(f"cut.ckpt/{name}", 100)
        with pytest.raises(RuntimeError, match=r"'cut\.ckpt' is not a whole sharded checkpoint"):
            io.load_checkpoint("cut.ckpt")


def test_two_hosts_refuse_fail_and_resume_alike():
    with pod.started("saving_host.py", "01", lambda _: {"CPU_NUM_DEVICES": "2"}) as hosts:
        assert [host.wait(300) for host in hosts] == [0, 0]


def test_shards_pass_by_the_users_own_plugin():
    class Own(TorchCheckpointIO):
        save_checkpoint = load_checkpoint = remove_checkpoint = None

    flags = {"enable_checkpointing": True, "callbacks": lambda: [ModelCheckpoint(".", "{epoch}")], **SMALL}
    run = on_mesh(Net, SHARDED, plugins=[Own()], max_epochs=2, **flags)
    assert os.listdir() == ["epoch=1.ckpt"] and "Own has no part in a sharded checkpoint" in run.warnings[0]
    resumed = on_mesh(Net, SHARDED, plugins=[Own()], max_epochs=2, ckpt_path="epoch=1.ckpt", **SMALL)
    for module in (resumed.module, Net.load_from_checkpoint("epoch=1.ckpt")):
        assert_same(module.state_dict(), run.module.state_dict())
