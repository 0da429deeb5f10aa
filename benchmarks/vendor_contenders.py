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
    return lambda *inputs: torch.ops.stand_in.device_views(compiled(*torch.ops.stand_in.host_views(inputs)))


def replayed(vendor: str, strategy: str, workload: Workload, tick: contenders.Tick) -> None:
    stand_ins = ROOT / "tests" / "stand_ins"
    sys.path[:0] = [str(stand_ins / f"for_{vendor}"), str(stand_ins)]
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = _CACHE.name
    on_device = getattr(sparkgap, strategy)(replay="require")
    sys.modules["stand_in"].loaded.compiler.lower = with_inductor
    contenders.fit(workload, tick, strategy=on_device, devices=1)


CONTENDERS = {
    "replay-hpu": partial(replayed, "hpu", "SingleHPUStrategy"),
    "replay-torch_tpu": partial(replayed, "torch_tpu", "SingleTorchTPUStrategy"),
}
