"""The contenders that use torch_xla without sparkgap."""

import torch
import torch_xla
from contenders import Tick, fit
from workloads import Workload


def stock(workload: Workload, tick: Tick) -> None:
    from lightning.fabric.accelerators import XLAAccelerator

    # Stock Lightning insists on a TPU. This changes the whole process, so each contender has its own.
    XLAAccelerator.auto_device_count = staticmethod(lambda: 1)
    XLAAccelerator.is_available = staticmethod(lambda: True)
    fit(workload, tick, accelerator="tpu", devices=1)


def stock_with_openxla(workload: Workload, tick: Tick) -> None:
    workload.model = torch.compile(workload.model, backend="openxla")
    stock(workload, tick)


def hand_written(workload: Workload, tick: Tick) -> None:
    device = torch_xla.device()
    (optimizer,), (schedule,) = workload.to(device).configure_optimizers()
    for batch in workload.train_dataloader():
        optimizer.zero_grad()
        batch = [tensor.to(device) for tensor in batch]
        loss = workload.loss(batch)
        loss.backward()
        optimizer.step()
        schedule["scheduler"].step()
        torch_xla.sync()
        tick(loss)


CONTENDERS = {
    "stock": stock,
    "openxla": stock_with_openxla,
    "hand-written": hand_written,
}
