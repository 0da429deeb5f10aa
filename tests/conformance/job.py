"""A job under DDP."""

import os
import signal
import time
from pathlib import Path

import lightning as L
import torch
from harness import Net, assert_same, loader, trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from rank import Shared, against_cpu, backend, devices, events, main, on_ranks, scenario, seeded, world
from torch import distributed, nn
from torch.nn import functional as F

import sparkgap
import sparkgap.fabric


def ours(package=sparkgap):
    return on_ranks(backend.ddp, package)


class Random(Shared):
    def build(self):
        return nn.Sequential(nn.Linear(16, 32), nn.Dropout(0.5), nn.Linear(32, 4))


def parity(**options):
    against_cpu(Shared, options or ours(), accumulate_grad_batches=2, gradient_clip_val=0.5)


def vote():
    fitter = trainer(limit_train_batches=1, limit_val_batches=0, **ours())
    fitter.fit(seeded(Shared))
    before, decide = len(events), fitter.strategy.reduce_boolean_decision
    is_first = fitter.global_rank == 0
    assert [decide(is_first, all=False), decide(is_first), decide(True), decide(False, all=False)] == [1, 0, 1, 0]
    assert events[before:] == []  # A reduction on the device would wait for all its work.


def resume():
    def fit(ckpt_path=None, **flags):
        torch.manual_seed(distributed.get_rank() + 10 * bool(ckpt_path))
        module = seeded(Random)
        trainer(**flags, **ours()).fit(module, ckpt_path=ckpt_path)
        return module.state_dict()

    unbroken = fit(max_epochs=2, enable_checkpointing=True, callbacks=[ModelCheckpoint(".", "{epoch}", save_top_k=-1)])
    assert_same(fit("epoch=0.ckpt", max_epochs=2), unbroken, 1e-6)


def with_fabric():
    fabric = L.Fabric(**ours(sparkgap.fabric))
    fabric.launch()
    x, y = loader().dataset[:16]
    net, expected = seeded(Net).net, seeded(Net).net
    wrapped, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=0.1))
    own = fabric.to_device((x[fabric.global_rank :: world], y[fabric.global_rank :: world]))
    fabric.backward(F.cross_entropy(wrapped(own[0]), own[1]))
    optimizer.step()
    F.cross_entropy(expected(x), y).backward()
    torch.optim.SGD(expected.parameters(), lr=0.1).step()
    fabric.save("fabric.ckpt", {"net": wrapped, "optimizer": optimizer})
    assert_same(torch.load("fabric.ckpt", weights_only=True)["net"], expected.state_dict(), 1e-4)
    assert fabric.all_reduce(torch.tensor(float(fabric.global_rank))).item() == (world - 1) / 2


def disturbed(rank, disturb):
    class Disturbed(Shared):
        def on_train_batch_start(self, batch, batch_idx):
            Path(f"pid-{os.getpid()}").touch()  # In the name, since a rank may end in the middle of a write.
            if batch_idx == 2:
                # Sleeping stands for a collective that never notices its peer's end.
                disturb() if self.global_rank == rank else time.sleep(0 if scenario == "sigterm" else 600)

    trainer(logger=False, enable_checkpointing=True, **ours()).fit(seeded(Disturbed))


def fail():
    raise KeyError("this rank's own error")


def after_seeding():
    L.seed_everything(0)
    parity()


main(
    {
        "all": [parity, vote, resume, with_fabric],
        "parity": [parity],
        "unchanged": [lambda: parity(accelerator="auto", devices=devices)],
        "seeded": [after_seeding],
        "sigterm": [lambda: disturbed(1, lambda: os.kill(os.getpid(), signal.SIGTERM))],
        "child fails": [lambda: disturbed(1, fail)],
        "parent fails": [lambda: disturbed(0, fail)],
        "parent is killed": [lambda: disturbed(0, lambda: os.kill(os.getpid(), signal.SIGKILL))],
    }
)
