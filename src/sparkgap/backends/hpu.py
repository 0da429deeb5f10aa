"""Intel Gaudi, through `habana_frameworks`."""

import os
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from sparkgap.backends.eager import EagerBackend, Job
from sparkgap.engines.base import Memory

_VISIBLE, _MODULE = "HABANA_VISIBLE_MODULES", "HLS_MODULE_ID"
_DEFAULT_RENDEZVOUS = {"MASTER_ADDR": "localhost", "MASTER_PORT": "12345"}


def _vendor(name: str) -> Any:
    return import_module(f"habana_frameworks.torch.{name}")


class HPUBackend(EagerBackend):
    """A unit is a module id. Whichever card a process holds, torch calls it `hpu:0`."""

    name = device_type = "hpu"
    label = "Gaudi card"
    package = "habana_frameworks.torch.core"
    how_to_install = "Install Intel's Gaudi software with the torch that it is built for, or use its Docker image."
    collectives = "hccl"
    compiler = "hpu_backend"
    distributions, variables = ("habana-torch-plugin",), ("HABANA_", "HLS_", "PT_HPU_")

    def units(self) -> list[int]:
        cards = int(_vendor("hpu").device_count())
        visible = os.environ.get(_VISIBLE, "").strip()
        if not cards or not visible:
            return list(range(cards))
        modules = [int(part) if part.strip().isdecimal() else -1 for part in visible.split(",")]
        if -1 in modules or len(set(modules)) < len(modules):
            raise RuntimeError(f"{_VISIBLE}={visible!r} is not valid. List distinct module ids, such as '0,1'.")
        # The vendor's count ignores the variable. In a container it can be the smaller of the two.
        return modules[:cards]

    def is_started(self) -> bool:
        return bool(getattr(_vendor("hpu"), "is_initialized", bool)())

    def select(self, unit: int | None) -> None:
        chosen = os.environ.get(_MODULE)
        if unit is None and not chosen and os.environ.get(_VISIBLE) and not self.is_started():
            unit = self.units()[0]  # Left alone, the vendor takes any free card, visible or not.
        if unit is None or chosen == str(unit):
            return
        if self.is_started():
            raise RuntimeError(
                f"Module {unit} cannot be used: this process already holds {f'module {chosen}' if chosen else 'a card'}"
                f", and cannot change it. Set {_MODULE}={unit} before the first use of 'hpu', or start a new process."
            )
        os.environ[_MODULE] = str(unit)

    def prepare(self, job: Job, is_launcher: bool) -> None:
        # The import sets these defaults. They would hide SLURM's main node, and make two jobs on one host collide.
        if _DEFAULT_RENDEZVOUS.items() <= os.environ.items() and "LOCAL_RANK" not in os.environ:
            for name in _DEFAULT_RENDEZVOUS:
                del os.environ[name]

    def join(self, job: Job, rank: int, local_rank: int, unit: int | None) -> int | None:
        if unit is None and job.nodes * job.processes > 1:
            unit = self.units()[local_rank]
        self.select(unit)  # First, since the vendor keeps a module id that is set, even one that is inherited.
        _vendor("distributed.hccl").initialize_distributed_hpu(job.nodes * job.processes, rank, local_rank)
        return unit

    def is_lazy(self) -> bool:
        return bool(_vendor("utils.internal").is_lazy())

    def flush(self) -> None:
        if self.is_lazy():
            _vendor("core").mark_step()

    def has_dynamic_shapes(self) -> bool:
        return os.environ.get("PT_HPU_ENABLE_REFINE_DYNAMIC_SHAPES", "").lower() in ("1", "true", "on", "yes", "y")

    def profiler_options(self, folder: str, rank: int) -> dict[str, Any]:
        activity = torch.profiler.ProfilerActivity  # The bridge has replaced it, and knows only its own members.
        return {"activities": [activity.CPU, activity.HPU]}

    def kind(self) -> str:
        return str(_vendor("hpu").get_device_name())

    def stats(self) -> dict[str, Any]:
        return dict(_vendor("hpu").memory_stats(self.device))

    def memory(self, device: torch.device) -> Memory:
        stats = self.stats()
        return Memory(stats["InUse"], stats["MaxInUse"], stats["Limit"] - stats["InUse"], stats["Limit"], of_host=False)

    def random_state(self) -> Tensor:
        return _vendor("hpu").get_rng_state()

    def set_random_state(self, state: Tensor) -> None:
        _vendor("hpu").set_rng_state(state)

    def seed(self, seed: int) -> None:
        _vendor("hpu").manual_seed_all(seed)
