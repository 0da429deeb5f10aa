"""The ways of training that are compared. Importing this module keeps XLA's libraries off the metadata host.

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
import numpy as np
import torch
import torch._dynamo  # Every optimizer imports it. Up here, that is on no contender's clock.
from workloads import Workload

from sparkgap import SingleDeviceXLAStrategy, XLAAccelerator, XLAStrategy

XLAAccelerator.is_available()  # It imports the engine's library.

Tick = Callable[[torch.Tensor], None]
QUIET = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"), False)
_INDUCTOR_CACHE = tempfile.TemporaryDirectory()


def with_sparkgap(workload: Workload, tick: Tick) -> None:
    replay = "require" if workload.automatic_optimization else True
    fit(workload, tick, strategy=SingleDeviceXLAStrategy(replay=replay))


def cpu_eager(workload: Workload, tick: Tick) -> None:
    fit(workload, tick, accelerator="cpu")


def cpu_inductor(workload: Workload, tick: Tick) -> None:
    workload.model = torch.compile(workload.model, dynamic=False)
    # An earlier benchmark's kernels would shorten the time to the first step.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = _INDUCTOR_CACHE.name
    cpu_eager(workload, tick)


def program_alone(workload: Workload, tick: Tick) -> None:
    """The limit: sparkgap's own program, fed its own results, with nothing else on the host."""
    steps = len(workload.batches)

    def repeat(launch: Callable[[], Any]) -> None:
        for _ in range(steps):
            tick(np.asarray(launch()))

    _with_program(workload, repeat)


def program_in_loop(workload: Workload, tick: Tick) -> None:
    """The limit for any strategy: the same within Lightning's loop, with no upload, guard, schedule or logging."""
    loader = workload.train_dataloader()

    def drive(launch: Callable[[], Any]) -> None:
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

        fit(Launching(), lambda _: tick(np.asarray(losses.pop())), accelerator="cpu")

    _with_program(workload, drive)


def _with_program(workload: Workload, drive: Callable[[Callable[[], Any]], None]) -> None:
    """Have sparkgap compile a step, and give `drive` a function that launches it and returns the loss."""
    from sparkgap.engines.jax import launches, target

    compile_program, origins_of = target.Target.compile, {}

    def compile_noting(where: Any, function: Any, forms: Any, origins: Any, *others: Any) -> Any:
        executable = compile_program(where, function, forms, origins, *others)
        if len(others) > 2:  # Traced work names no weights.
            origins_of[executable] = origins
        return executable

    def repeat(executable: Any, arguments: list[Any], _: bool) -> list[Any]:
        results: list[Any] = []

        def launch() -> Any:
            results[:] = executable(arguments)
            for origin, result in zip(origins_of[executable], results, strict=False):
                arguments[origin] = result
            return results[len(origins_of[executable])]

        if executable not in origins_of:
            return executable(arguments)
        drive(launch)
        return results

    workload.batches = workload.batches[:1]
    with mock.patch.object(target.Target, "compile", compile_noting), mock.patch.object(launches, "launch", repeat):
        with_sparkgap(workload, lambda _: None)


def on_mesh(sharding: str, workload: Workload, tick: Tick) -> float:
    """Returns the share of the bytes of parameters and optimizer state that one device holds."""
    from sparkgap.engines.jax.tensors import holder, value_of

    shares = []

    def measure(trainer: L.Trainer, _: Any) -> None:
        state = [tensor for entry in trainer.optimizers[0].state.values() for tensor in entry.values() if tensor.dim()]
        values = {holder(value_of(tensor)) for tensor in (*workload.parameters(), *state)}  # Small ones share one.
        arrays = [value.array for value in values]
        shares.append(sum(each.addressable_shards[0].data.nbytes for each in arrays) / sum(a.nbytes for a in arrays))

    strategy = XLAStrategy(sharding, split_batches=True, replay="require")
    fit(workload, tick, L.pytorch.callbacks.LambdaCallback(on_train_end=measure), strategy=strategy)
    return shares[0]


CONTENDERS = {
    "sparkgap": with_sparkgap,
    "sparkgap-torch_xla": with_sparkgap,
    "cpu": cpu_eager,
    "inductor": cpu_inductor,
    "program": program_alone,
    "looped-program": program_in_loop,
    "mesh-data": partial(on_mesh, "data"),
    "mesh-fsdp": partial(on_mesh, "fsdp"),
}


def fit(workload: L.LightningModule, tick: Tick, *callbacks: L.Callback, **options: Any) -> None:
    """One epoch, without logger, bar or checkpoints."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    callback = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda _, __, outputs, *___: tick(outputs["loss"]))
    L.Trainer(**options, **QUIET, callbacks=[callback, *callbacks], max_epochs=1).fit(workload)
