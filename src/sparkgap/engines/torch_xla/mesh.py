"""All of a run's XLA devices as one, through torch_xla's SPMD mode."""

from collections.abc import Collection, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_xla.distributed import spmd

from sparkgap.cluster.spec import Spec
from sparkgap.engines.base import Layout, MeshEngine, TensorFunction
from sparkgap.engines.torch_xla import private, program
from sparkgap.engines.torch_xla.engine import XLAEngine

_READABLE_BYTES = 2**22


class XLAMeshEngine(XLAEngine, MeshEngine):
    """XLA partitions each program, and adds the collectives."""

    def __init__(self, mesh: Mapping[str, int], ordinals: Sequence[Sequence[int]]) -> None:
        """`ordinals` lists the devices of each host, in the order of the hosts."""
        super().__init__(0)
        # With each host's devices side by side, a host's rows of a batch are consecutive.
        self._mesh = spmd.Mesh(np.concatenate(ordinals), tuple(mesh.values()), tuple(mesh))
        self._first_axis = next(iter(mesh))
        self._local_count = len(ordinals[0])
        self._upload_specs: dict[tuple[Any, ...], Any] = {}

    def _send(self, tensors: Sequence[Tensor], layouts: Sequence[Layout] = ()) -> list[Tensor]:
        pairs = list(zip_longest(tensors, layouts, fillvalue=()))
        models = {
            i: model for i, (_, model) in enumerate(pairs) if isinstance(model, Tensor) and not self.is_whole(model)
        }
        others = [pair for i, pair in enumerate(pairs) if i not in models]
        arguments = [tensor for tensor, _ in others], self.device, [self._upload_spec(*pair) for pair in others]
        uploaded = iter(self.without_recording(private.graphs.upload, *arguments) if others else ())
        return [self._like(tensor, models[i]) if i in models else next(uploaded) for i, tensor in enumerate(tensors)]

    def _like(self, tensor: Tensor, model: Tensor) -> Tensor:
        uploaded = tensor.to(self.device)  # The data waits on the host until it is marked.
        private.spmd.place(uploaded, private.spmd.sharding_of(model))
        return uploaded

    def spread(self, tensor: Tensor, spec: Spec) -> Tensor:
        if not any(spec) or tensor.requires_grad or tensor.layout != torch.strided:
            return tensor
        tensor = tensor.to(self.device)
        if self.is_whole(tensor):
            private.spmd.place(tensor, self._mesh.get_op_sharding(_partition(spec)))
        return tensor

    def upload_parts(self, tensors: Sequence[Tensor], axis: str) -> list[Tensor] | None:
        hosts, ways = self._mesh.size() // self._local_count, self._mesh.mesh_shape[0]
        own = ways // hosts
        if self._first_axis != axis or ways % hosts or any(len(t) % own or not t.numel() for t in tensors):
            return None
        uploaded = []
        for tensor in tensors:
            pieces = tensor.chunk(own)
            shards = [pieces[device * own // self._local_count].contiguous() for device in range(self._local_count)]
            sharding = self._mesh.get_op_sharding((axis, *[None] * (tensor.dim() - 1)))
            uploaded.append(private.spmd.from_shards(shards, sharding, [len(tensor) * hosts, *tensor.shape[1:]]))
        return uploaded

    def is_whole(self, tensor: Tensor) -> bool:
        return not private.spmd.is_split(tensor)

    def combined(self, grads: Sequence[Tensor], parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        return [self.constrained(grad, self.sharding_of(model)) for grad, model in zip(grads, parameters, strict=True)]

    def sharding_of(self, tensor: Tensor) -> Any:
        return self._mesh.get_op_sharding(()) if self.is_whole(tensor) else private.spmd.sharding_of(tensor)

    @staticmethod
    def constrained(tensor: Tensor, sharding: Any) -> Tensor:
        result = tensor.detach().clone()
        private.spmd.constrain(result, sharding)
        return result

    def compile(
        self, function: TensorFunction, inputs: Sequence[Tensor], keep: Collection[int] = (), early: int = 0
    ) -> TensorFunction:
        if self._local_count == self._mesh.size():
            return MeshProgram(self, function, inputs, keep)
        of_weights = {tensor.shape for tensor in inputs if tensor.requires_grad}

        def readable(tensor: Tensor | None) -> Tensor | None:
            """Reading a split tensor takes all hosts, so a host that alone logs or prints a result would hang."""
            if tensor is None or tensor.shape in of_weights or not tensor.dim() or tensor.nbytes > _READABLE_BYTES:
                return tensor
            return self.constrained(torch.view_copy(tensor.detach(), tensor.shape), self._mesh.get_op_sharding(()))

        return MeshProgram(self, lambda tensors: list(map(readable, function(tensors))), inputs, keep)

    def save_planner(self) -> Any:
        from torch_xla.experimental.distributed_checkpoint import SPMDSavePlanner

        return SPMDSavePlanner()

    def _upload_spec(self, tensor: Any, spec: Any) -> Any:
        if isinstance(spec, Tensor) or not any(spec):
            return None
        key = (tensor.shape, tensor.dtype, spec)
        if key not in self._upload_specs:
            self._upload_specs[key] = private.spmd.upload_sharding(tensor, self._mesh, _partition(spec))
        return self._upload_specs[key]


class MeshProgram(program.XLAProgram):
    """A program whose inputs lie on the mesh as they did when it was compiled, and whose results keep them so."""

    _engine: XLAMeshEngine

    def _stand_ins(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[int]]:
        """A placeholder cannot be sharded, so these share the inputs' buffers, which tracing does not touch."""
        engine = self._engine
        private.graphs.wait_for_launches([tensor for tensor in inputs if not tensor.is_cpu])
        stand_ins: dict[int, Tensor] = {}
        for tensor in inputs:
            stand_in = tensor.detach().clone()
            # Each must be a parameter of its own. XLA folds or shares scalars, and a view is computed from its base.
            is_apart = not tensor.is_cpu and tensor.dim() > 0 and private.graphs.is_buffer(stand_in)
            if not is_apart or private.graphs.buffer_id(stand_in) in stand_ins:
                zeros = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
                (stand_in,) = engine.upload([zeros], [tensor])
            stand_ins[private.graphs.buffer_id(stand_in)] = stand_in
        self._seeds: set[int] = set()
        traced = list(stand_ins.values())
        self._shardings = list(map(engine.sharding_of, traced))
        self._on_device = [position for position, tensor in enumerate(inputs) if not tensor.is_cpu]
        self._names = _names([traced[position] for position in self._on_device])
        return traced, list(stand_ins)

    def _parameters_of(self, results: Sequence[Tensor]) -> list[tuple[int, Tensor]]:
        """In SPMD mode, listing the parameters gives them new ids. So they go by their buffers."""
        found = [
            (identifier, private.graphs.buffer_id(value), value)
            for identifier, value in private.graphs.graph_inputs(results)
        ]
        self._seeds |= {buffer for identifier, buffer, _ in found if identifier == private.graphs.SEED_ID}
        return [(private.graphs.SEED_ID if buffer in self._seeds else buffer, value) for _, buffer, value in found]

    def _compile(self, inputs: Sequence[Tensor]) -> None:
        private.graphs.refresh_views(inputs)
        super()._compile(inputs)

    def _new_value(self, tensor: Tensor, position: int) -> Tensor:
        return self._engine.constrained(tensor, self._shardings[position])

    def _ready(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """A hook or an earlier program may have left an input in another layout, which XLA would misread."""
        inputs = super()._ready(inputs)
        names = _names([inputs[position] for position in self._on_device])
        if names != self._names:
            for position, name, expected in zip(self._on_device, names, self._names, strict=True):
                if name != expected:
                    # A reshape, since a clone of a buffer would keep its layout.
                    moved = torch.view_copy(inputs[position].detach(), inputs[position].shape)
                    self._engine.fill(inputs[position], self._engine.constrained(moved, self._shardings[position]))
            self._engine.flush()
        return inputs


def _names(tensors: Sequence[Tensor]) -> list[str]:
    return [name or "{replicated}" for name in private.spmd.sharding_names(tensors)]


def _partition(spec: Spec) -> tuple[Any, ...]:
    return tuple(axes[0] if len(axes) == 1 else axes or None for axes in spec)
