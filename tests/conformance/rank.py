"""What a job's script needs as one rank of it: `SCRIPT DEVICE SCENARIO DEVICES [NODES]`."""

import os
import sys
from pathlib import Path

import lightning as L
import torch
from harness import Evaluated, assert_same, loader, trainer
from models import Stacked
from torch import distributed
from vendors import BACKENDS

import sparkgap

backend, scenario, devices = BACKENDS[sys.argv[1]], sys.argv[2], sys.argv[3]
nodes = int(sys.argv[4]) if len(sys.argv) > 4 else 1
world = nodes * len(getattr(sparkgap, backend.accelerator).get_parallel_devices(devices))
torch.set_float32_matmul_precision("highest")
stand_in = sys.modules.get("stand_in")
events = getattr(stand_in, "events", [])


def on_ranks(strategy, package=sparkgap, **options):
    return {"strategy": getattr(package, strategy)(**options), "devices": devices, "num_nodes": nodes}


def seeded(make):
    """`torch.manual_seed` would start TorchTPU before the launch, which one scenario does on purpose."""
    torch.default_generator.manual_seed(0)
    return make()


class Shared(Evaluated):
    """The global batch has 16 rows, of which a rank gets every `world`-th."""

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    configure_optimizers = Stacked.configure_optimizers

    def train_dataloader(self):
        rows, size = loader().dataset, self.trainer.world_size
        sampler = torch.utils.data.DistributedSampler(rows, size, self.global_rank, shuffle=False)
        return torch.utils.data.DataLoader(rows, 16 // size, sampler=sampler)


def weights_of(fitter):
    fitter.save_checkpoint("weights.ckpt", weights_only=True)
    weights = sparkgap.XLACheckpointIO().load_checkpoint("weights.ckpt")["state_dict"]
    fitter.strategy.barrier()
    return weights


def against_cpu(make, where, tolerance=1e-4, callbacks=(), read=lambda t: t.lightning_module.state_dict(), **flags):
    """Fit on the ranks and on one CPU, and return the first Trainer."""
    fitter = trainer(**where, **flags, callbacks=list(callbacks))
    fitter.fit(seeded(make))
    assert fitter.world_size == world and fitter.strategy.root_device == torch.device(backend.device_type, 0)
    expected, alone = seeded(make), trainer("cpu", devices=1, **flags)
    torch.default_generator.manual_seed(0)
    alone.fit(expected)
    assert_same(read(fitter), expected.state_dict(), tolerance)
    assert_same(fitter.callback_metrics.get("val_loss"), alone.callback_metrics.get("val_loss"), tolerance)
    return fitter


def fabric_loop(fabric, make, wrap=lambda step: step, finish=lambda fabric, state: None):
    """Three updates, each of two batches and with clipping. Returns the weights, and the norms of the gradients."""
    fabric.launch()
    net = seeded(make)
    net, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9))

    def backward(x, y):
        fabric.backward(torch.nn.functional.cross_entropy(net(x), y) / 2)

    def update(x, y):
        backward(x, y)
        norm = fabric.clip_gradients(net, optimizer, max_norm=0.3, error_if_nonfinite=False)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    first, second, norms = wrap(backward), wrap(update), []
    batches = [[part[fabric.global_rank :: fabric.world_size] for part in batch] for batch in loader(6, 16)]
    for one, other in zip(batches[::2], batches[1::2], strict=True):
        with fabric.no_backward_sync(net):
            first(*fabric.to_device(one))
        norms.append(second(*fabric.to_device(other)).item())
    finish(fabric, {"net": net, "optimizer": optimizer})
    name = f"fabric-{os.getpid()}.ckpt" if fabric.world_size == 1 else "fabric.ckpt"
    fabric.save(name, {"net": net})
    weights = sparkgap.XLACheckpointIO().load_checkpoint(name)["net"]
    fabric.barrier()
    fabric.strategy.teardown()
    return weights, norms


def on_one_cpu():
    return L.Fabric(accelerator="cpu", devices=1)


def main(scenarios):
    """A scenario may also name some functions of "all". Each rank that comes through leaves `done-RANK`."""
    named = {function.__name__: function for function in scenarios["all"]}
    for function in scenarios.get(scenario) or [named[name] for name in scenario.split(",")]:
        function()
    claims = [event for event in events if event.startswith("claim")]
    Path(f"done-{distributed.get_rank()}").write_text(" ".join(claims))
