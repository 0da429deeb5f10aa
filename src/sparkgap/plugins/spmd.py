"""What the strategies for many XLA devices have in common, in Trainer and Fabric."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from typing_extensions import override

from sparkgap.cluster import batching
from sparkgap.cluster import sharding as shardings
from sparkgap.cluster.hosts import Hosts, global_batches
from sparkgap.cluster.sharding import DATA, Rules, Sharding
from sparkgap.engines.base import MeshRuntime
from sparkgap.state import placement, sharded_checkpoint

from .accelerator import XLAAccelerator
from .batches import upload_batch
from .checkpoint_io import is_users_own
from .namespace import (
    CheckpointIO,
    FabricAccelerator,
    MisconfigurationException,
    rank_zero_info,
    rank_zero_warn,
    set_rank,
)
from .xla import OnXLA

_T = TypeVar("_T")
_LAUNCHERS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


class OnXLAMesh(OnXLA):
    """It comes before Lightning's `ParallelStrategy` in the bases.

    To Lightning each host is one rank. Every tensor is already that of the global batch, so nothing is reduced.
    """

    strategy_name = "xla"
    is_distributed = False
    """Otherwise Lightning would add a sampler that repeats samples to make the hosts' parts equal."""
    distributed_sampler_kwargs: Any = None
    num_nodes = 1
    _mesh_runtime: MeshRuntime | None = None
    _sharding: Sharding | None = None

    def __init__(
        self,
        sharding: Literal["data", "fsdp"] = "data",
        split_batches: bool = False,
        mesh: Mapping[str, int] | None = None,
        rules: Rules | None = None,
        replay: bool | Literal["require"] = True,
        state_dict_type: Literal["full", "sharded"] = "full",
        accelerator: FabricAccelerator | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision: Any = None,
        debug: bool = False,
    ) -> None:
        shardings.check(sharding, mesh, rules)
        if not isinstance(split_batches, bool):
            raise ValueError(f"split_batches={split_batches!r} is not valid. Pass True or False.")
        if state_dict_type not in ("full", "sharded"):
            raise ValueError(f"state_dict_type={state_dict_type!r} is not valid. Pass 'full' or 'sharded'.")
        self.sharding, self.split_batches, self.mesh, self.rules = sharding, split_batches, mesh, rules
        self.state_dict_type = state_dict_type
        self._hosts = Hosts()
        self._has_named_batch = False
        super().__init__(debug, replay, accelerator=accelerator, io=checkpoint_io, precision=precision)
        XLAAccelerator.backend.require_mesh()

    @classmethod
    @override
    def names(cls) -> dict[str, dict[str, Any]]:
        return {"xla": {}, "xla_fsdp": {"sharding": "fsdp"}}

    @property
    def root_device(self) -> torch.device:
        return torch.device("xla", 0)

    @property
    def parallel_devices(self) -> list[torch.device] | None:
        return self._parallel_devices

    @parallel_devices.setter
    def parallel_devices(self, devices: list[torch.device] | None) -> None:
        if devices and len(devices) != (count := XLAAccelerator.auto_device_count()):
            raise MisconfigurationException(
                f"XLAStrategy drives all {count} XLA devices of a host, and devices= names {len(devices)}. "
                f'Pass devices={count} or "auto", or use SingleDeviceXLAStrategy.'
            )
        self._parallel_devices = devices
        if devices:
            self._expect_idle_tpu_warning()

    @property
    def global_rank(self) -> int:
        return self._hosts.index

    node_rank = global_rank

    @property
    def local_rank(self) -> int:
        return 0

    @property
    def world_size(self) -> int:
        return self._hosts.count

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return tensor

    def barrier(self, name: str | None = None) -> None:
        self._hosts.gather(None)

    def broadcast(self, obj: _T, src: int = 0) -> _T:
        return self._hosts.broadcast(obj, src)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = sum(self._hosts.gather(bool(decision)))
        return votes == self._hosts.count if all else votes > 0

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_hosts": Hosts()}

    @override
    def _of_all_ranks(self, value: _T) -> list[_T]:
        return self._hosts.gather(value)

    @override
    def _start_runtime(self) -> MeshRuntime:
        backend = self.accelerator.backend
        hosts, devices = backend.join_hosts()
        self._check_launch(hosts.count)
        self._hosts = hosts
        set_rank(hosts.index)
        plan = self._for_this_run("_sharding", Sharding(self.sharding, self.mesh, self.rules, devices))
        rank_zero_info(
            f"sparkgap: using {devices} XLA device(s) ({backend.kind()}) on {hosts.count} host(s), "
            f"with sharding={self.sharding!r} and the mesh {plan.mesh}"
        )
        return self._for_this_run("_mesh_runtime", backend.start_mesh(plan.mesh, plan.of_batch))

    def _check_launch(self, hosts: int) -> None:
        """Processes with no common runtime would each train alone, and no collective would say so."""
        claims = {name: int(os.environ[name]) for name in _LAUNCHERS if os.environ.get(name, "").isdecimal()}
        if "SLURM_STEP_NUM_TASKS" in claims or os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive"):
            claims.pop("SLURM_NTASKS", None)  # That counts the allocation, of which this process may be all.
        for name, value in {**claims, "num_nodes": self.num_nodes}.items():
            if value not in (1, hosts):
                raise RuntimeError(
                    f"{name}={value} says that there are {value} processes, but XLA's runtime has {hosts}, so they "
                    "would not train together. Start one process on each host of the pod, or one process alone."
                )

    def _started_mesh(self) -> tuple[MeshRuntime, Sharding]:
        self._start()
        assert self._mesh_runtime and self._sharding
        return self._mesh_runtime, self._sharding

    @override
    def _place(self, module: Module) -> None:
        runtime, plan = self._started_mesh()
        specs = plan.of_parameters(module)
        specs |= {id(p.grad): specs[id(p)] for p in module.parameters() if not is_lazy(p) and p.grad is not None}
        state = (*module.parameters(), *module.buffers())
        self._hosts.share_weights([tensor for tensor in state if not is_lazy(tensor) and tensor.is_cpu])
        placement.to_device(module, runtime, lambda ts: runtime.upload_as(ts, [specs.get(id(t), ()) for t in ts]))

    @override
    def _write(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any) -> None:
        if self.state_dict_type == "full":
            return super()._write(checkpoint, path, storage_options)
        if storage_options is not None:
            raise TypeError(
                f"storage_options={storage_options!r} has no meaning for a sharded checkpoint. Leave it out."
            )
        if is_users_own(self.checkpoint_io):
            rank_zero_warn(
                f"{type(self.checkpoint_io).__name__} has no part in a sharded checkpoint, of which no host holds the "
                "whole. Pass state_dict_type='full' to have it write."
            )
        with self._blaming("work for a checkpoint"):
            sharded_checkpoint.save(checkpoint, str(path), self._mesh_runtime, self._hosts)

    def _global_loader(self, loader: Any, may_split: bool, may_upload: bool, is_training: bool) -> Any:
        runtime, plan = self._started_mesh()
        factor = self._hosts.count if self.split_batches else plan.devices
        if is_training and not self._has_named_batch:
            self._has_named_batch = True
            size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
            whole = f"{size * factor} samples, which is {factor} x {size}" if size else f"{factor} loader batch(es)"
            rank_zero_info(f"sparkgap: the global batch is {whole}, over {plan.devices} device(s)")

        def upload(tensors: Sequence[Tensor]) -> list[Tensor] | None:
            return runtime.upload_parts(tensors, DATA) if may_upload else None

        return global_batches(loader, factor, self._hosts, upload, may_split)


class Uploading(batching.Wrapping):
    """A loader whose batches go straight to their shards."""

    def __init__(self, loader: Any, runtime: MeshRuntime) -> None:
        super().__init__(loader)
        self._self_runtime = runtime

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __iter__(self) -> Any:
        for batch in self.__wrapped__:
            uploaded = upload_batch(batch, self._self_runtime)
            yield self._self_runtime.spread(batch) if uploaded is None else uploaded
