import atexit
import contextlib
import functools
import os
import socket
import sys
import types
import warnings

import stand_in
import torch
import torch._dynamo
import torch.distributed as dist
from stand_in.collectives import RelayGroup
from stand_in.device import HostDevice

_JOB = ("RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT", "TORCH_TPU_SLICEBUILDER_ADDRESSES", "TORCH_TPU_TOPOLOGY")
_TOPOLOGIES = {1: "1,1,1", 2: "2,1,1", 4: "2,2,1", 8: "2,2,2"}
_FROM_2_13 = ("get_rng_state", "initial_seed") if torch.__version__ >= "2.13" else ()
_FOR_TORCH_ONLY = (
    *("is_available", "device_count", "current_device", "set_device", "synchronize", "device", "current_stream"),
    *_FROM_2_13,
)

tpu = sys.modules["torch.tpu"] = types.ModuleType("torch.tpu")
chip = None


def _acquire():
    if "WORLD_SIZE" not in os.environ:
        return "all"
    if missing := [name for name in _JOB if name not in os.environ]:
        raise RuntimeError(f"missing required environment variables: {missing}")
    return os.environ["LOCAL_RANK"]


def _guarded(name, function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        if not sys._getframe(1).f_globals["__name__"].startswith("torch."):
            if name in _FOR_TORCH_ONLY:
                raise RuntimeError(f"torch.tpu.{name} is internal. Use torch.accelerator instead.")
            warnings.warn(f"{name}() is experimental and subject to change without notice.", stacklevel=2)
        return function(*args, **kwargs)

    return call


def _generator():
    chip.claim()
    return chip.generator


def _set_launch_env(*, nnodes=None, nproc_per_node=None):
    if nnodes == 1 and (nproc_per_node not in _TOPOLOGIES or nproc_per_node > stand_in.device_count()):
        raise RuntimeError(f"No TPU topology found for count: {nproc_per_node}")
    if nnodes > 1 and not os.environ.get("TPU_WORKER_HOSTNAMES"):
        raise ValueError("set_tpu_launch_env(): expected environment variable TPU_WORKER_HOSTNAMES")
    addresses = []
    for index in range(nnodes * nproc_per_node):
        with socket.create_server(("127.0.0.1", 0)) as free:
            addresses.append(f"localhost:{free.getsockname()[1] if nnodes == 1 else 8070 + index}")
    os.environ.setdefault("TORCH_TPU_SLICEBUILDER_ADDRESSES", ",".join(addresses))
    os.environ.setdefault("TORCH_TPU_TOPOLOGY", _TOPOLOGIES[nproc_per_node])


def _new_group(*arguments):
    if _generator() and chip.claimed == "all":
        raise RuntimeError("This process started its runtime alone, before the job's variables were set.")
    reductions = (dist.ReduceOp.SUM, dist.ReduceOp.MIN, dist.ReduceOp.MAX, dist.ReduceOp.PRODUCT, dist.ReduceOp.AVG)
    return RelayGroup("tpu_dist", "tpu", reductions, *arguments)


def _profiler_config(*, run_dir=None, worker_rank=None):
    """The vendor's tracer reads its options from one text, in which it knows no way to quote the folder."""
    if worker_rank is not None and not isinstance(worker_rank, str):
        raise TypeError(f"worker_rank must be a string, got {type(worker_rank)}")
    options = {"run_dir": run_dir, "worker_rank": worker_rank and f'"{worker_rank}"'}
    text = ",".join(f"{name}:{value}" for name, value in options.items() if value is not None)
    config = type("TpuProfilerConfig", (torch.profiler._ExperimentalConfig,), {"text": text})
    return config(custom_profiler_config=text)


def _prepare_trace(profile, stock=torch.profiler.profile.prepare_trace):
    """In the place of the vendor's plug-in for Kineto, which torch starts for this activity."""
    if torch.profiler.ProfilerActivity.PrivateUse1 in profile.activities:
        stand_in.events.append(f"trace {getattr(profile.experimental_config, 'text', 'run_dir:/tmp')}")
        profile.activities = {torch.profiler.ProfilerActivity.CPU}
    stock(profile)


_FUNCTIONS = {
    "is_available": lambda: chip is not None,
    "device_count": lambda: 1 if chip and chip.claimed not in (None, "all") else stand_in.device_count(),
    "current_device": lambda: 0,
    "device": lambda device: contextlib.nullcontext(),
    "set_device": lambda device: None,
    "synchronize": lambda device=None: chip.claim(),
    "is_initialized": lambda: bool(chip and chip.claimed is not None),
    "get_device_name": lambda device=None: "TPU v5p",
    "get_device_properties": lambda device=None: types.SimpleNamespace(name="TPU v5p", total_memory=chip.usage.limit),
    "manual_seed_all": lambda seed: chip and _generator().manual_seed(seed),
    "initial_seed": lambda: _generator().initial_seed(),
    "get_rng_state": lambda device="tpu": _generator().get_state(),
    "set_rng_state": lambda state, device="tpu": _generator().set_state(state),
    "stream": lambda stream: contextlib.nullcontext(),
    "current_stream": lambda device=None: torch.accelerator.current_stream(),
    "Stream": lambda device=None, priority=0: torch.Stream("tpu"),
    "Event": lambda: torch.Event("tpu"),
    "get_amp_supported_dtype": lambda: [torch.bfloat16, torch.float16],
}
vars(tpu).update({name: _guarded(name, function) for name, function in _FUNCTIONS.items()})
tpu._is_in_bad_fork = lambda: False
tpu.distributed = types.SimpleNamespace(set_tpu_launch_env=_guarded("set_tpu_launch_env", _set_launch_env))
tpu.profiler = types.SimpleNamespace(TpuProfilerConfig=_guarded("TpuProfilerConfig", _profiler_config))

if stand_in.device_count():
    torch.profiler.profile.prepare_trace = _prepare_trace
    chip = HostDevice("tpu", _acquire, keeps_mutations=False)
    torch._register_device_module("tpu", tpu)
    torch._dynamo.register_backend(chip.compiler, "tpu")
    dist.Backend.register_backend("tpu_dist", _new_group, devices=["tpu"])
    atexit.register(lambda: dist.is_initialized() and dist.barrier())
else:
    torch.tpu = tpu
