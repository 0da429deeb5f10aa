"""All XLA devices of a host or a pod, as one."""

import os
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

from torch import Tensor
from torch.nn import Module, MultiheadAttention
from torch.nn.parameter import is_lazy
from typing_extensions import override

from sparkgap.backends import xla
from sparkgap.cluster import sharding as shardings
from sparkgap.cluster.hosts import Hosts, global_batches
from sparkgap.cluster.sharding import DATA, Sharding
from sparkgap.cluster.spec import Spec
from sparkgap.core import trees
from sparkgap.engines.base import Engine, MeshEngine
from sparkgap.state import placement

from ..namespace import MisconfigurationException, rank_zero_info, set_rank
from .base import Topology

_T = TypeVar("_T")
_LAUNCHERS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


class Mesh(Topology):
    """To Lightning each host is one rank. Every tensor is already that of the global batch, so nothing is reduced."""

    aliases: ClassVar[dict[str, dict[str, Any]]] = {"xla_fsdp": {"sharding": "fsdp"}}
    drives_several = True
    hosts: Hosts = Hosts()
    _has_named_batch = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "hosts": Hosts()}

    @override
    def configure(self) -> dict[str, Any]:
        strategy = self._strategy
        shardings.check(strategy.sharding, strategy.mesh, strategy.rules)
        if not isinstance(strategy.split_batches, bool):
            raise ValueError(f"split_batches={strategy.split_batches!r} is not valid. Pass True or False.")
        self.backend.require_mesh()
        return {}

    @override
    def choose(self, devices: Any) -> Any:
        if devices and len(devices) != (count := self.backend.count()):
            raise MisconfigurationException(
                f"XLAStrategy drives all {count} XLA devices of a host, and devices= names {len(devices)}. "
                f'Pass devices={count} or "auto", or use SingleDeviceXLAStrategy.'
            )
        return devices

    @override
    def start(self) -> MeshEngine:
        backend, strategy = self._strategy.accelerator.backend, self._strategy
        hosts, devices = backend.join_hosts()
        _check_launch(hosts.count, strategy.num_nodes)
        self.hosts = hosts
        set_rank(hosts.index)
        self._plan = plan = Sharding(strategy.sharding, strategy.mesh, strategy.rules, devices)
        rank_zero_info(
            f"sparkgap: using {devices} XLA device(s) ({backend.kind()}) on {hosts.count} host(s), "
            f"with sharding={strategy.sharding!r} and the mesh {plan.mesh}"
        )
        return xla.library().start_mesh(plan.mesh)

    @override
    def place(self, module: Module, engine: Any) -> None:
        specs = self._plan.of_parameters(module)
        specs |= {id(p.grad): specs[id(p)] for p in module.parameters() if not is_lazy(p) and p.grad is not None}
        state = (*module.parameters(), *module.buffers())
        self.hosts.share_weights([tensor for tensor in state if not is_lazy(tensor) and tensor.is_cpu])
        placement.to_device(module, engine, lambda ts: engine.upload(ts, [specs.get(id(t), ()) for t in ts]))
        if self._plan.mesh.get(DATA, 1) > 1:
            _name_repeated_work(module, engine)

    @override
    def loadable(self, saved: Any, optimizer: Any, engine: Engine) -> Any:
        return placement.saved_state_to_device(saved, optimizer, engine)

    def loader(self, loader: Any, engine: MeshEngine, may_split: bool, may_upload: bool, is_training: bool) -> Any:
        """Return a loader of global batches."""
        factor = self.hosts.count if self._strategy.split_batches else self._plan.devices
        if is_training and not self._has_named_batch:
            self._has_named_batch = True
            size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
            whole = f"{size * factor} samples, which is {factor} x {size}" if size else f"{factor} loader batch(es)"
            rank_zero_info(f"sparkgap: the global batch is {whole}, over {self._plan.devices} device(s)")

        def upload(tensors: Sequence[Tensor]) -> list[Tensor] | None:
            return engine.upload_parts(tensors, DATA) if may_upload else None

        return global_batches(loader, factor, self.hosts, upload, may_split)

    @override
    def specs_of_batch(self, tensors: Sequence[Tensor]) -> Sequence[Spec]:
        return [self._plan.of_batch(tensor.shape) for tensor in tensors]

    @override
    def spread(self, batch: Any, engine: MeshEngine) -> Any:
        return trees.map_tensors(batch, lambda tensor: engine.spread(tensor, self._plan.of_batch(tensor.shape)))

    @override
    def gather(self, value: _T) -> list[_T]:
        return self.hosts.gather(value)


host_index = property(lambda strategy: strategy._topology.hosts.index)
host_count = property(lambda strategy: strategy._topology.hosts.count)


def _name_repeated_work(model: Module, engine: MeshEngine) -> None:
    if names := [name for name, module in model.named_modules() if _stacks_experts(module)]:
        rank_zero_info(
            f"sparkgap: {names[0] or 'the model'} is a mixture of experts. If it uses grouped_mm, as Hugging Face's "
            "do by default, each device computes that for the whole batch, which is slow."
        )
    names = [name for name, module in model.named_modules() if isinstance(module, MultiheadAttention)]
    if names and not engine.splits_joined_rows:
        rank_zero_info(
            f"sparkgap: {names[0] or 'the model'} is an nn.MultiheadAttention, whose projections each device computes "
            "for the whole batch under torch_xla, which is slow. The JAX engine, sparkgap[jax], splits them."
        )


def _stacks_experts(module: Module) -> bool:
    weights = [each for each in module.parameters(recurse=False) if not is_lazy(each)]
    return hasattr(module, "num_experts") and any(weight.dim() == 3 for weight in weights)


def _check_launch(hosts: int, num_nodes: int) -> None:
    """Processes with no common runtime would each train alone, and no collective would say so."""
    claims = {name: int(os.environ[name]) for name in _LAUNCHERS if os.environ.get(name, "").isdecimal()}
    if "SLURM_STEP_NUM_TASKS" in claims or os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive"):
        claims.pop("SLURM_NTASKS", None)  # That counts the allocation, of which this process may be all.
    for name, value in {**claims, "num_nodes": num_nodes}.items():
        if value not in (1, hosts):
            raise RuntimeError(
                f"{name}={value} says that there are {value} processes, but XLA's runtime has {hosts}, so they "
                "would not train together. Start one process on each host of the pod, or one process alone."
            )
