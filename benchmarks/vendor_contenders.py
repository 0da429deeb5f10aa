"""Replay on the stand-ins for Gaudi and TorchTPU, whose graphs inductor compiles for the CPU."""

import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import contenders
import torch
from timing import ROOT
from torch import Tensor, fx
from torch._inductor.compile_fx import compile_fx
from workloads import Workload

import sparkgap

_ops = torch.ops.stand_in
_CACHE = tempfile.TemporaryDirectory()


def with_inductor(graph: fx.GraphModule, examples: list[Tensor]) -> Callable[..., Any]:
    """The compiled code works on the device's own memory."""
    for node in graph.graph.nodes:
        node.meta.clear()
        if "device" in node.kwargs:
            node.update_kwarg("device", torch.device("cpu"))
    graph.recompile()
    with torch._guards.tracing(None), torch.utils._python_dispatch._disable_current_modes():
        compiled = compile_fx(graph, [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype) for t in examples])
    addresses, views = [None] * len(examples), [None] * len(examples)

    def run(*inputs: Tensor) -> list[Tensor]:
        """A view as a CPU tensor serves for as long as its input has the same address."""
        now = list(map(Tensor.data_ptr, inputs))
        moved = [position for position, pair in enumerate(zip(now, addresses, strict=True)) if pair[0] != pair[1]]
        for position, view in zip(moved, _ops.host_views([inputs[i] for i in moved]) if moved else (), strict=True):
            addresses[position], views[position] = now[position], view
        return _ops.device_views(compiled(*views))

    return run


def replayed(vendor: str, strategy: str, workload: Workload, tick: contenders.Tick) -> None:
    stand_ins = ROOT / "tests" / "stand_ins"
    sys.path[:0] = [str(stand_ins / f"for_{vendor}"), str(stand_ins)]
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = _CACHE.name
    on_device = getattr(sparkgap, strategy)(replay="require")
    sys.modules["stand_in"].loaded.compiler.lower = with_inductor
    contenders.fit(workload, tick, strategy=on_device, devices=1)


CONTENDERS = {
    "hpu": partial(replayed, "hpu", "SingleHPUStrategy"),
    "torch_tpu": partial(replayed, "torch_tpu", "SingleTorchTPUStrategy"),
}
