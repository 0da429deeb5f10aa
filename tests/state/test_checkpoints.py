import errno
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from harness import Counts, Evaluated, Net, assert_same, child_environment, fit, in_new_process, loader
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from models import CNN, Transformer
from torch import nn

from sparkgap import XLACheckpointIO
from sparkgap.state import random_state

FIXTURES = Path(__file__).parents[1] / "fixtures"
xla = pytest.mark.xla
both = pytest.mark.parametrize("replay", [True, False])


def saving(**options):
    """Trainer flags that keep every checkpoint, as saved/<step>.ckpt."""
    options = {"dirpath": "saved", "filename": "{step}", "save_top_k": -1, "auto_insert_metric_name": False, **options}
    return {"enable_checkpointing": True, "callbacks": lambda: [ModelCheckpoint(**options)]}


class Noisy(Evaluated):
    """Draws from every generator that a checkpoint holds."""

    own_generator = False
    scale = 1.0

    def build(self):
        return nn.Sequential(nn.Linear(16, 32), nn.Dropout(0.3), nn.Linear(32, 4))

    def on_train_epoch_start(self):
        self.scale = random.uniform(0.5, 1) * np.random.uniform(0.5, 1) * (1 + torch.rand(()).item())

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * self.scale, batch[1]

    def train_dataloader(self):
        return loader(4, shuffle=True, generator=torch.Generator().manual_seed(3) if self.own_generator else None)


def final_state(run):
    return run.module.state_dict(), run.trainer.optimizers[0].state_dict(), run.trainer.global_step


RESUMES = {
    "after the epoch": ({}, {}),
    "after validation": ({"save_on_train_epoch_end": False}, {}),
    "after the last batch": ({"every_n_train_steps": 4}, {}),
    "after the last batch, no validation": ({"every_n_train_steps": 4}, {"limit_val_batches": 0}),
    "counting steps": ({}, {"max_steps": 12, "max_epochs": -1}),
    "counting steps, after validation": ({"save_on_train_epoch_end": False}, {"max_steps": 12, "max_epochs": -1}),
    "counting steps, after the last batch": ({"every_n_train_steps": 4}, {"max_steps": 12, "max_epochs": -1}),
    "reloading": ({}, {"reload_dataloaders_every_n_epochs": 1}),
}


@xla
@pytest.mark.parametrize(("name", "replay"), [*((name, True) for name in RESUMES), ("after the epoch", False)])
def test_a_resume_at_an_epochs_end_equals_the_unbroken_run(name, replay):
    options, flags = RESUMES[name]
    flags = {"max_epochs": 3, **flags}
    unbroken = fit(Noisy, replay, **saving(**options), **flags)
    resumed = fit(Noisy, replay, ckpt_path="saved/4.ckpt", seed=1, **flags)
    assert_same(final_state(resumed), final_state(unbroken))
    assert resumed.trainer.logger.rows == [row for row in unbroken.trainer.logger.rows if row["step"] >= 4]


@xla
@pytest.mark.parametrize("limit", [{"max_epochs": 1}, {"max_steps": 4}])
def test_a_finished_fit_continues_with_the_loaders_own_generator(limit):
    own = type("Own", (Noisy,), {"own_generator": True})
    fit(own, **limit).trainer.save_checkpoint("first.ckpt")
    longer = {"max_epochs": 3} | {name: value * 3 for name, value in limit.items()}
    assert_same(final_state(fit(own, ckpt_path="first.ckpt", **longer)), final_state(fit(own, **longer)))


@xla
def test_a_resumed_step_is_the_same_one_program():
    fit(Net, **saving())
    counts = Counts()
    run = fit(Net, "require", ckpt_path="saved/12.ckpt", max_epochs=2, callbacks=lambda: [counts])
    assert run.steps == (12, 0)
    assert (counts.per_step("compiles"), counts.per_step("executions")) == ([0] * 11, [1] * 11)


@xla
@both
@pytest.mark.parametrize("written_on", ["cpu", "xla"])
def test_checkpoints_move_between_the_cpu_and_xla(written_on, replay):
    writer, reader = ("cpu", replay) if written_on == "cpu" else (replay, "cpu")
    fit(CNN, writer, **saving())
    resumed = fit(CNN, reader, ckpt_path="saved/12.ckpt", max_epochs=2)
    assert_same(final_state(resumed), final_state(fit(CNN, "cpu", max_epochs=2)), 5e-5)


@xla
@pytest.mark.engine("torch_xla")
def test_a_checkpoint_of_lightnings_own_xla_strategy_resumes():
    in_new_process("""
        import harness
        from lightning.fabric.accelerators import XLAAccelerator

        XLAAccelerator.auto_device_count = staticmethod(lambda: 1)
        XLAAccelerator.is_available = staticmethod(lambda: True)
        run = harness.fit(harness.Net, accelerator="tpu", devices=1, enable_checkpointing=True, logger=False)
        assert type(run.trainer.strategy).__module__.startswith("lightning")
    """)
    resumed = fit(Net, "require", ckpt_path="checkpoints/epoch=0-step=12.ckpt", max_epochs=2)
    assert_same(final_state(resumed), final_state(fit(Net, "cpu", max_epochs=2)), 5e-5)


@xla
def test_a_checkpoint_needs_only_torch():
    class Keeping(Transformer):
        def __init__(self, backbone):
            super().__init__()
            self.save_hyperparameters(logger=False)
            self.backbone = backbone

    class Extra(Transformer):
        def on_save_checkpoint(self, checkpoint):
            square = self.net[1].self_attn.out_proj.weight.detach()
            checkpoint["extra"] = [{"square": square, "transposed": square.t()}]

    fit(Extra, limit_train_batches=2, **saving())
    fit(lambda: Keeping(nn.Linear(2, 2)), limit_train_batches=1, **saving())
    in_new_process("""
        import sys, torch
        sys.modules.update(sparkgap=None, torch_xla=None, lightning=None)
        checkpoint = torch.load("saved/2.ckpt", weights_only=True)
        weights, (extra,) = checkpoint["state_dict"], checkpoint["extra"]
        assert weights["net.0.weight"].data_ptr() == weights["net.2.weight"].data_ptr() and weights._metadata
        assert torch.equal(extra["square"].t(), extra["transposed"])
        sys.modules.pop("lightning")
        assert torch.load("saved/1.ckpt", weights_only=False)["hyper_parameters"]["backbone"].weight.is_cpu
    """)


@xla
def test_a_checkpoint_has_the_cpus_content_and_one_more_key():
    fit(CNN, "cpu", **saving(dirpath="cpu"))
    fit(CNN, **saving())
    ours, stock = (torch.load(f"{folder}/12.ckpt", weights_only=True) for folder in ("saved", "cpu"))
    assert ours.pop("sparkgap")["version"] == 1
    assert_same({**ours, "callbacks": None}, {**stock, "callbacks": None}, 5e-5)


@xla
@both
@pytest.mark.parametrize(
    "plugins", [list, lambda: [AsyncCheckpointIO()], lambda: [AsyncCheckpointIO(XLACheckpointIO())]]
)
def test_saving_changes_nothing_and_each_file_has_its_own_step(engine, plugins, replay):
    class Watched(Noisy):
        def on_train_batch_end(self, *_):
            assert all(tensor.device.type == engine.device_type for tensor in self.state_dict().values())
            self.seen.append(self.net[0].weight.detach().cpu())

    run = fit(Watched, replay, plugins=plugins(), **saving(every_n_train_steps=1))
    assert_same(final_state(run), final_state(fit(Noisy, replay)))
    saved = [torch.load(f"saved/{step}.ckpt") for step in range(1, 5)]
    assert_same([checkpoint["state_dict"]["net.0.weight"] for checkpoint in saved], run.module.seen)
    assert [checkpoint["optimizer_states"][0]["state"][0]["step"] for checkpoint in saved] == [1, 2, 3, 4]


@xla
def test_an_fsspec_url():
    unbroken = fit(Noisy, max_epochs=2, **saving(dirpath="memory://runs"))
    assert sorted(fsspec.filesystem("memory").ls("/runs", detail=False)) == ["/runs/4.ckpt", "/runs/8.ckpt"]
    assert_same(final_state(fit(Noisy, max_epochs=2, ckpt_path="memory://runs/4.ckpt")), final_state(unbroken))


@xla
def test_the_version_1_fixture_resumes():
    """Written by one epoch of `Noisy` with its own generator. It must never be written again."""
    draws = []

    def draw(*_):
        draws.append((random.random(), np.random.rand(), torch.rand(()).item()))

    run = fit(
        Noisy,
        ckpt_path=FIXTURES / "version_1.ckpt",
        max_epochs=2,
        callbacks=lambda: [LambdaCallback(on_train_epoch_start=draw)],
    )
    assert (run.trainer.global_step, run.warnings) == (8, [])
    assert draws == [pytest.approx(FIXTURE_DRAWS)]


FIXTURE_DRAWS = (0.7579544029403025, 0.7151893663724195, 0.47314453125)


def test_a_later_version_of_our_key_is_named():
    with pytest.warns(UserWarning, match="has version 99.*Upgrade sparkgap"):
        assert random_state.read({"sparkgap": {"version": 99}}, 0, 1) is None


@pytest.mark.parametrize("path", ["a.ckpt", "new/folder/a b[1].ckpt", "memory://place/a[1]*.ckpt", "file://a.ckpt"])
def test_a_file_is_replaced_whole_or_not_at_all(path):
    class Unpicklable:
        def __reduce__(self):
            raise KeyboardInterrupt

    io = XLACheckpointIO()
    for value in (1, 2):
        io.save_checkpoint({"value": torch.tensor(value)}, path)
    with pytest.raises(KeyboardInterrupt):
        io.save_checkpoint({"value": Unpicklable()}, path)
    fs, name = fsspec.core.url_to_fs(path)
    assert torch.load(fs.open(name)) == {"value": 2} and fs.ls(name.rpartition("/")[0], detail=False) == [name]


def test_a_link_is_written_through():
    Path("last.ckpt").symlink_to("real.ckpt")
    XLACheckpointIO().save_checkpoint({"value": 1}, "last.ckpt")
    assert Path("last.ckpt").is_symlink() and torch.load("real.ckpt") == {"value": 1}


def test_a_full_disk_leaves_the_old_file():
    import resource

    io, limits = XLACheckpointIO(), resource.getrlimit(resource.RLIMIT_FSIZE)
    io.save_checkpoint({"value": 1}, "a.ckpt")
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        with pytest.raises(OSError, match=r"'a\.ckpt' could not be written.*is unchanged") as error:
            io.save_checkpoint({"value": torch.zeros(2**23)}, "a.ckpt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.value.errno == errno.EFBIG
    assert io.load_checkpoint("a.ckpt") == {"value": 1} and list(Path().iterdir()) == [Path("a.ckpt")]


def test_kill_9_during_a_write_leaves_the_old_file():
    io = XLACheckpointIO()
    io.save_checkpoint({"value": torch.zeros(1)}, "last.ckpt")
    code = """
import sparkgap, torch
while True:
    sparkgap.XLACheckpointIO().save_checkpoint({"value": torch.zeros(25_000_000)}, "last.ckpt")
"""
    with subprocess.Popen([sys.executable, "-c", code], env=child_environment()) as writer:
        while writer.poll() is None:
            if list(Path().glob(".*.partial")):
                writer.send_signal(signal.SIGSTOP)
                time.sleep(0.2)
                writer.send_signal(signal.SIGKILL if list(Path().glob(".*.partial")) else signal.SIGCONT)
            time.sleep(0.005)
    assert writer.returncode == -signal.SIGKILL
    assert len(io.load_checkpoint("last.ckpt")["value"]) in (1, 25_000_000)
    io.save_checkpoint({}, "last.ckpt")
    assert list(Path().iterdir()) == [Path("last.ckpt")]


def test_a_file_cut_anywhere_is_named():
    io, rng = XLACheckpointIO(), random.Random(0)
    whole = (FIXTURES / "version_1.ckpt").read_bytes()
    for size in (0, 1, 3, 4, len(whole) - 30, *rng.sample(range(len(whole) - 30), 30)):
        Path("cut.ckpt").write_bytes(whole[:size])
        with pytest.raises(RuntimeError, match=rf"'cut\.ckpt' \({size} bytes\) is not a whole checkpoint"):
            io.load_checkpoint("cut.ckpt")


def test_other_load_errors_stay_as_they_are():
    with pytest.raises(FileNotFoundError, match=r"absent\.ckpt"):
        XLACheckpointIO().load_checkpoint("absent.ckpt")
    torch.save({"value": nn.ReLU()}, "code.ckpt")
    with pytest.raises(Exception, match="Weights only load failed"):
        XLACheckpointIO().load_checkpoint("code.ckpt", weights_only=True)


@pytest.mark.xla
def test_large_tensors_are_fetched_apart_and_small_ones_together(monkeypatch):
    from sparkgap.backends.xla import XLABackend
    from sparkgap.state import placement

    def download(tensors):
        transfers.append([len(tensor) for tensor in tensors])
        return [tensor.cpu() for tensor in tensors]

    monkeypatch.setattr(placement, "_CHUNK_BYTES", 400)
    transfers, expected = [], [torch.randn(size) for size in (100, 101, 3, 4)]
    assert_same(placement.host_copy(XLABackend().start(0).upload(expected), download), expected)
    assert transfers == [[100], [101], [3, 4]]


@xla
@pytest.mark.parametrize("name", ["by-jax.ckpt", "sharded-by-jax.ckpt", "by-torch_xla.ckpt"])
def test_a_checkpoint_of_either_engine_resumes(name):
    """Each is from one epoch of `Net`. The sharded one is from four devices, with fsdp and split_batches=True."""
    resumed = fit(Net, "require", ckpt_path=FIXTURES / name, max_epochs=2)
    assert_same(final_state(resumed), final_state(fit(Net, "cpu", max_epochs=2)), 5e-5)
