"""Google's TorchTPU. Most of `torch.tpu` raises unless torch is the caller, so this uses `torch.accelerator`."""

import math
import os
import re
import warnings
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import get_device_states

from sparkgap.backends.eager import EagerBackend, Job
from sparkgap.core import matmul, torch_private
from sparkgap.engines.base import Memory
from sparkgap.engines.eager import EagerEngine

_ADDRESSES = "TORCH_TPU_SLICEBUILDER_ADDRESSES"
_TOPOLOGY, _FUSE = "TORCH_TPU_TOPOLOGY", "TORCH_TPU_DEFER_AND_FUSE"
_FIRST_PORT = 8070
"""The vendor's own choice for a job on several hosts."""


def _experimental(name: str, *args: Any, **kwargs: Any) -> Any:
    """Call a function of `torch.tpu` that has no counterpart in torch. Its warning is not the user's concern."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?is).*experimental")
        return attrgetter(f"tpu.{name}")(torch)(*args, **kwargs)


def _require_slice_topology(job: Job) -> None:
    """The vendor fills in the shape of one host, however many there are."""
    topology = os.environ.get(_TOPOLOGY, "")
    if math.prod(map(int, re.findall(r"\d+", topology))) <= job.processes:
        found = f"{topology!r} describes one host at most" if topology else "it is not set"
        raise ValueError(
            f"num_nodes={job.nodes} needs the shape of the whole slice in {_TOPOLOGY}, and {found}. "
            f"Set it on every host, as in {_TOPOLOGY}=4,4,1 for a v5e-16."
        )


class TorchTPUBackend(EagerBackend):
    """The vendor gives each local rank its device, so units cannot be picked."""

    name = "torch_tpu"
    device_type = "tpu"
    label = "TorchTPU device"
    package = "torch_tpu"
    how_to_install = "Install sparkgap's `torch-tpu` extra, on Python 3.11 and torch 2.11 or newer."
    collectives = "tpu_dist"
    compiler = "tpu"
    compiler_changes_inputs = can_pick_units = False
    distributions, variables = ("torch_tpu", "libtpu"), ("TORCH_TPU_", "TPU_", "LIBTPU_")

    def units(self) -> list[int]:
        # Without a chip `torch.tpu` still exists, but the device type does not.
        current = torch.accelerator.current_accelerator()
        if current is None or current.type != "tpu":
            return []
        # Once a rank has started, the vendor counts that rank's devices instead of the host's.
        in_job = os.environ.get("LOCAL_WORLD_SIZE") if self.is_started() else None
        return list(range(int(in_job or torch.accelerator.device_count())))

    def is_started(self) -> bool:
        return bool(_experimental("is_initialized"))

    def select(self, unit: int | None) -> None:
        """A process drives the first device that it can address."""

    def start(self, index: int | None = None) -> EagerEngine:
        engine = super().start(index)
        torch_private.mark_started(self.device_type)
        return engine

    def prepare(self, job: Job, is_launcher: bool) -> None:
        if job.nodes > 1:
            _require_slice_topology(job)
        elif not is_launcher:
            # The vendor would pick free ports, and so other ones in each rank.
            ports = range(_FIRST_PORT, _FIRST_PORT + job.processes)
            os.environ.setdefault(_ADDRESSES, ",".join(f"localhost:{port}" for port in ports))
        try:
            _experimental("distributed.set_tpu_launch_env", nnodes=job.nodes, nproc_per_node=job.processes)
        except RuntimeError as error:
            raise ValueError(
                f"devices={job.processes} cannot be used: this {self.kind()} host has no such topology ({error}). "
                'Pass devices=1 or "auto".'
            ) from error

    def join(self, job: Job, rank: int, local_rank: int, unit: int | None) -> None:
        os.environ.update(WORLD_SIZE=str(job.nodes * job.processes), RANK=str(rank), LOCAL_RANK=str(local_rank))
        os.environ["LOCAL_WORLD_SIZE"] = str(job.processes)

    def advice(self) -> str | None:
        if _FUSE in os.environ:
            return None
        return (
            "TorchTPU runs each operation that is not compiled as a program of its own. "
            f"For speed, set {_FUSE}=1 before Python starts."
        )

    def caveat(self) -> str | None:
        if (precision := matmul.precision()) == "highest":
            return None
        return (
            f"The matmul precision is {precision!r}, so float32 products are less exact than the CPU's. "
            "For the CPU's results, call torch.set_float32_matmul_precision('highest')."
        )

    def profiler_options(self, folder: str, rank: int) -> dict[str, Any]:
        if "," in folder:  # The vendor joins its options with commas, and quotes no folder.
            raise ValueError(
                f"TorchTPU cannot write a trace to {folder!r}, which has a comma. "
                "Pass profiler=PyTorchProfiler(dirpath=...) with another folder."
            )
        config = _experimental("profiler.TpuProfilerConfig", run_dir=folder, worker_rank=str(rank))
        return {**super().profiler_options(folder, rank), "experimental_config": config}

    def kind(self) -> str:
        return str(_experimental("get_device_name"))

    def memory(self, device: torch.device) -> Memory:
        stats = torch.accelerator.memory_stats()
        used, peak = (stats.get(f"allocated_bytes.all.{name}", 0) for name in ("current", "peak"))
        info: Callable[[], tuple[int, int]] | None = getattr(torch.accelerator, "get_memory_info", None)
        if info:
            return Memory(used, peak, *info(), of_host=False)
        limit = _experimental("get_device_properties").total_memory
        return Memory(used, peak, limit - used, limit, of_host=False)

    def stats(self) -> dict[str, Any]:
        return self.memory(self.device).figures()

    def random_state(self) -> Tensor:
        # From torch 2.13 only torch may call the vendor's function, and `torch.accelerator` has none for it yet.
        _, (state,) = get_device_states(torch.empty(1, device=self.device))
        return state

    def set_random_state(self, state: Tensor) -> None:
        _experimental("set_rng_state", state)

    def seed(self, seed: int) -> None:
        _experimental("manual_seed_all", seed)
