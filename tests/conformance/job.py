"""One rank of a job: `job.py DEVICE SCENARIO DEVICES [NODES]`. Each rank that comes through leaves `done-RANK`."""

import os
import signal
import sys
import time
from pathlib import Path

import lightning as L
import torch
from harness import Evaluated, Net, assert_same, loader, trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import distributed, nn
from torch.nn import functional as F
from vendors import BACKENDS

import sparkgap
import sparkgap.fabric

backend, scenario, devices = BACKENDS[sys.argv[1]], sys.argv[2], sys.argv[3]
nodes = int(sys.argv[4]) if len(sys.argv) > 4 else 1
world = nodes * len(getattr(sparkgap, backend.accelerator).get_parallel_devices(devices))
torch.set_float32_matmul_precision("highest")
events = getattr(sys.modules.get("stand_in"), "events", [])


def ours(package=sparkgap):
    return {"strategy": getattr(package, backend.ddp)(), "devices": devices, "num_nodes": nodes}


def seeded(make):
    """`torch.manual_seed` would start TorchTPU before the launch, which one scenario does on purpose."""
    torch.default_generator.manual_seed(0)
    return make()


class Shared(Evaluated):
    size = 16 // world

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(loader().dataset, self.size, sampler=self.sampler())

    def sampler(self):
        place = {"num_replicas": self.trainer.world_size, "rank": self.global_rank}
        return torch.utils.data.DistributedSampler(loader().dataset, shuffle=False, **place)


class Random(Shared):
    def build(self):
        return nn.Sequential(nn.Linear(16, 32), nn.Dropout(0.5), nn.Linear(32, 4))


def parity(**options):
    module, fitter = seeded(Shared), trainer(accumulate_grad_batches=2, gradient_clip_val=0.5, **(options or ours()))
    fitter.fit(module)
    assert fitter.world_size == world and fitter.strategy.root_device == torch.device(backend.device_type, 0)
    expected, alone = seeded(Shared), trainer("cpu", devices=1, accumulate_grad_batches=2, gradient_clip_val=0.5)
    expected.size = 16
    alone.fit(expected)
    assert_same(module.state_dict(), expected.state_dict(), 1e-4)
    assert_same(fitter.callback_metrics["val_loss"], alone.callback_metrics["val_loss"], 1e-4)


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


SCENARIOS = {
    "all": lambda: (parity(), vote(), resume(), with_fabric()),
    "parity": parity,
    "unchanged": lambda: parity(accelerator="auto", devices=devices),
    "seeded": after_seeding,
    "sigterm": lambda: disturbed(1, lambda: os.kill(os.getpid(), signal.SIGTERM)),
    "child fails": lambda: disturbed(1, fail),
    "parent fails": lambda: disturbed(0, fail),
    "parent is killed": lambda: disturbed(0, lambda: os.kill(os.getpid(), signal.SIGKILL)),
}
SCENARIOS[scenario]()
Path(f"done-{distributed.get_rank()}").write_text(" ".join(event for event in events if event.startswith("claim")))
