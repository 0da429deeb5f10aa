"""One of two processes with two devices each, which a launcher's variables describe: `real_host.py SCENE`."""

import os
import signal
import sys
from unittest import mock

import lightning as L
import models
import torch
from harness import assert_same, fit
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from meshes import TENSOR_PARALLEL, Shares, on_mesh, sized
from torchmetrics.classification import MulticlassAccuracy

import sparkgap.fabric

ACROSS_HOSTS = {**TENSOR_PARALLEL, "mesh": {"model": 2, "data": 2}}
SHORT = {"rows": 48, "limit_val_batches": 0, "num_nodes": 2}


class Measured(models.MLP):
    def __init__(self):
        super().__init__()
        self.accuracy = MulticlassAccuracy(4, average="micro")

    def validation_step(self, batch, batch_idx):
        self.accuracy(self.net(batch[0]), batch[1])
        self.log_dict({"accuracy": self.accuracy, "val_loss": self.loss(batch)}, sync_dist=True)


def like_one_cpu(run, expected):
    """The first host alone has a logger's rows."""
    actual, wanted = run.observed(), expected.observed()
    assert_same(
        {**actual, "logged": actual["logged"] if run.trainer.is_global_zero else wanted["logged"]}, wanted, 5e-5
    )


def train():
    """35 rows end in a global batch of 3, and the 21 of validation in one of 5."""
    for model, options, shares in (
        (Measured, {}, (1, 1, 1, 0.25)),
        (Measured, {"sharding": "fsdp"}, (0.25,) * 4),
        (Measured, ACROSS_HOSTS, (0.5,) * 4),
        (models.CNN, {"replay": False}, None),
    ):
        noted = [Shares()] * bool(shares)
        run = on_mesh(model, options, 35, num_nodes=2, callbacks=noted.copy)
        like_one_cpu(run, fit(sized(model, 16, 35), "cpu"))
        assert (run.trainer.world_size, run.steps) == (2, (3, 0) if shares else (0, 3))
        assert not shares or noted[0].seen[0] == shares, noted[0].seen

    def loop(fabric, size):
        L.seed_everything(0)
        module = sized(models.MLP, size, 35)()
        wrapped, optimizer = fabric.setup(module.net, module.configure_optimizers())
        for x, y in fabric.setup_dataloaders(module.train_dataloader()):
            optimizer.zero_grad()
            fabric.backward(torch.nn.functional.cross_entropy(wrapped(x), y))
            optimizer.step()
        return {name: value.cpu() for name, value in module.state_dict().items()}

    fabric = L.Fabric(strategy=sparkgap.fabric.XLAStrategy("fsdp"), num_nodes=2)
    fabric.launch()
    assert_same(loop(fabric, 4), loop(L.Fabric(accelerator="cpu"), 16), 5e-5)


def save():
    """Each checkpoint is resumed here, and by the test on one host. The test has left one of its own too.

    Last, the second host alone is told to requeue.
    """
    expected = fit(sized(models.MLP, 16, 48), "cpu", max_epochs=2, limit_val_batches=0).module.state_dict()
    for kind in ("full", "sharded"):
        saver = [ModelCheckpoint(".", kind)]
        options = {"sharding": "fsdp", "state_dict_type": kind}
        on_mesh(models.MLP, options, callbacks=saver.copy, enable_checkpointing=True, **SHORT)
    for name in ("full", "sharded", "one-host"):
        resumed = on_mesh(models.MLP, ACROSS_HOSTS, ckpt_path=f"{name}.ckpt", max_epochs=2, **SHORT)
        assert_same(resumed.module.state_dict(), expected, 5e-5)
    with mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call") as command:
        flags = {"callbacks": sending(signal.SIGUSR1, 1), "default_root_dir": "requeued"}
        run = on_mesh(models.MLP, {"sharding": "fsdp"}, **flags, **SHORT)
    assert (run.trainer.global_step, command.call_count) == (3, run.trainer.is_global_zero)


def sending(number, rank):
    def send(trainer, *_):
        if (trainer.global_rank, trainer.global_step) == (rank, 1):
            os.kill(os.getpid(), number)

    return lambda: [LambdaCallback(on_train_batch_start=send)]


def signalled(number):
    flags = {"enable_checkpointing": True, "logger": False, "max_epochs": 3}
    on_mesh(models.MLP, {"sharding": "fsdp"}, callbacks=sending(number, int(sys.argv[2])), **flags, **SHORT)
    sys.exit("The fit went on to its end.")


SCENES = {"train": train, "save": save, "term": lambda: signalled(signal.SIGTERM), "kill": lambda: signalled(9)}
SCENES[sys.argv[1]]()
