"""The ways of training that are compared. Importing this module keeps torch_xla off the metadata host.

Each contender trains a workload for one epoch, and calls `tick` with the loss after every step.
"""

import logging
import os
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="none", PJRT_DEVICE="CPU")

import lightning as L
import torch
import torch._dynamo  # Every optimizer imports it. Up here, that is on no contender's clock.
import torch_xla
from workloads import Workload

from sparkgap import SingleDeviceXLAStrategy, XLAStrategy

Tick = Callable[[torch.Tensor], None]
_INDUCTOR_CACHE = tempfile.TemporaryDirectory()


def with_sparkgap(workload: Workload, tick: Tick) -> None:
    replay = "require" if workload.automatic_optimization else True
    _fit(workload, tick, strategy=SingleDeviceXLAStrategy(replay=replay))


def stock(workload: Workload, tick: Tick) -> None:
    from lightning.fabric.accelerators import XLAAccelerator

    # Stock Lightning insists on a TPU. This changes the whole process, so each contender has its own.
    XLAAccelerator.auto_device_count = staticmethod(lambda: 1)
    XLAAccelerator.is_available = staticmethod(lambda: True)
    _fit(workload, tick, accelerator="tpu", devices=1)


def stock_with_openxla(workload: Workload, tick: Tick) -> None:
    workload.model = torch.compile(workload.model, backend="openxla")
    stock(workload, tick)


def hand_written(workload: Workload, tick: Tick, shard: Callable[[torch.Tensor], Any] = id) -> None:
    device = torch_xla.device()
    (optimizer,), (schedule,) = workload.to(device).configure_optimizers()
    for batch in workload.train_dataloader():
        optimizer.zero_grad()
        batch = [tensor.to(device) for tensor in batch]
        for tensor in batch:
            shard(tensor)
        loss = workload.loss(batch)
        loss.backward()
        optimizer.step()
        schedule["scheduler"].step()
        torch_xla.sync()
        tick(loss)


def cpu_eager(workload: Workload, tick: Tick) -> None:
    _fit(workload, tick, accelerator="cpu")


def cpu_inductor(workload: Workload, tick: Tick) -> None:
    workload.model = torch.compile(workload.model, dynamic=False)
    # An earlier benchmark's kernels would shorten the time to the first step.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = _INDUCTOR_CACHE.name
    cpu_eager(workload, tick)


def program_alone(workload: Workload, tick: Tick) -> None:
    """The limit: sparkgap's own program, fed its own results, with nothing else on the host."""
    steps = len(workload.batches)

    def repeat(launch: Callable[[], torch.Tensor]) -> None:
        for _ in range(steps):
            tick(_read(launch()))

    _with_program(workload, repeat)


def program_in_loop(workload: Workload, tick: Tick) -> None:
    """The limit for any strategy: the same within Lightning's loop, with no upload, guard, schedule or logging."""
    loader = workload.train_dataloader()

    def fit(launch: Callable[[], torch.Tensor]) -> None:
        losses, nothing = [], torch.zeros(())

        class Launching(L.LightningModule):
            automatic_optimization = False

            def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
                losses.append(launch())
                return nothing  # Lightning would detach the loss, which is work for the device.

            def train_dataloader(self) -> Any:
                return loader

            def configure_optimizers(self) -> None:
                return None

        _fit(Launching(), lambda _: tick(_read(losses.pop())), accelerator="cpu")

    _with_program(workload, fit)


def _with_program(workload: Workload, drive: Callable[[Callable[[], torch.Tensor]], None]) -> None:
    """Have sparkgap compile a step, and give `drive` a function that launches it and returns the loss."""
    from sparkgap.engines.torch_xla import private, program

    call, run = program.XLAProgram.__call__, private.graphs.run_cached

    def repeat(compiled: Any, key: bytes, arguments: list[torch.Tensor]) -> list[torch.Tensor]:
        changed = [
            (compiled._unshuffle[index], compiled._arguments.index(position))
            for index, position in enumerate(compiled._mutated)
        ]
        results: list[torch.Tensor] = []

        def launch() -> torch.Tensor:
            results[:] = run(key, arguments)
            for result, argument in changed:
                arguments[argument] = results[result]
            return results[0]

        drive(launch)
        return results

    def call_repeatedly(compiled: Any, inputs: Any) -> Any:
        with mock.patch.object(private.graphs, "run_cached", partial(repeat, compiled)):
            return call(compiled, inputs)

    workload.batches = workload.batches[:1]
    with mock.patch.object(program.XLAProgram, "__call__", call_repeatedly):
        with_sparkgap(workload, lambda _: None)


def _read(loss: torch.Tensor) -> torch.Tensor:
    return torch_xla._XLAC._xla_get_cpu_tensors([loss])[0]


def on_mesh(sharding: str, workload: Workload, tick: Tick) -> float:
    """Returns the share of the bytes of parameters and optimizer state that one device holds."""
    shares = []

    def measure(trainer: L.Trainer, _: Any) -> None:
        state = [tensor for entry in trainer.optimizers[0].state.values() for tensor in entry.values() if tensor.dim()]
        tensors = [tensor.detach() for tensor in (*workload.parameters(), *state)]
        torch_xla._XLAC._xla_sync_multi(tensors, [], True)
        held = sum(shards[0][0].nbytes for shards in torch_xla._XLAC._get_local_shards(tensors))
        shares.append(held / sum(tensor.nbytes for tensor in tensors))

    strategy = XLAStrategy(sharding, split_batches=True, replay="require")
    _fit(workload, tick, L.pytorch.callbacks.LambdaCallback(on_train_end=measure), strategy=strategy)
    return shares[0]


def hand_written_on_mesh(workload: Workload, tick: Tick) -> None:
    from torch_xla import runtime
    from torch_xla.distributed import spmd

    if not runtime.is_spmd():
        runtime.use_spmd()
    count = runtime.global_runtime_device_count()
    mesh = spmd.Mesh(list(range(count)), (count,), ("data",))
    hand_written(workload, tick, lambda tensor: spmd.mark_sharding(tensor, mesh, ("data", None)))


CONTENDERS = {
    "sparkgap": with_sparkgap,
    "stock": stock,
    "openxla": stock_with_openxla,
    "hand-written": hand_written,
    "cpu": cpu_eager,
    "inductor": cpu_inductor,
    "program": program_alone,
    "looped-program": program_in_loop,
}
ON_MESH = {
    "mesh-hand-written": hand_written_on_mesh,
    "mesh-data": partial(on_mesh, "data"),
    "mesh-fsdp": partial(on_mesh, "fsdp"),
}
XLA_PEERS = ("stock", "openxla", "hand-written")


def _fit(workload: L.LightningModule, tick: Tick, *callbacks: L.Callback, **options: Any) -> None:
    """One epoch, without logger, bar or checkpoints."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    callback = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda _, __, outputs, *___: tick(outputs["loss"]))
    L.Trainer(
        **options,
        callbacks=[callback, *callbacks],
        max_epochs=1,
        logger=False,
        enable_progress_bar=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    ).fit(workload)
