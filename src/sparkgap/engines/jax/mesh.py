"""All of a run's XLA devices as one. XLA partitions each program, and adds the collectives."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
import torch
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from torch import Tensor

from sparkgap.cluster.spec import Spec
from sparkgap.engines.base import Layout, MeshEngine
from sparkgap.engines.jax import arrays, functions, gathers, tape, target, tensors, transfers
from sparkgap.engines.jax.arrays import Array
from sparkgap.engines.jax.engine import JaxEngine
from sparkgap.engines.jax.target import Shapes, Target
from sparkgap.engines.jax.tensors import Form, Value

_READABLE_BYTES = 2**22


class MeshTarget(Target):
    is_mesh = True

    def __init__(self, devices: Sequence[Any], mesh: Mapping[str, int]) -> None:
        # With each host's devices side by side, a host's rows of a batch are consecutive.
        super().__init__(sorted(devices, key=lambda device: (device.process_index, device.id)))
        self.mesh = Mesh(np.array(self.devices).reshape(tuple(mesh.values())), tuple(mesh), automatic(mesh))
        self.whole = NamedSharding(self.mesh, PartitionSpec())
        self.hosts = len({device.process_index for device in devices})

    def sharding(self, spec: Spec, shape: Sequence[int]) -> Any:
        """JAX splits only a dimension that its axes divide. Each layout has one spelling, as forms are compared."""
        ways = self.mesh.shape
        entries = [
            tuple(axis for axis in axes if ways[axis] > 1) if size % math.prod(ways[a] for a in axes) == 0 else ()
            for axes, size in zip(spec, shape, strict=False)
        ]
        while entries and not entries[-1]:
            entries.pop()
        return NamedSharding(self.mesh, PartitionSpec(*(axes or None for axes in entries)))

    def holds(self, sharding: Any) -> bool:
        return sharding is not None and sharding.device_set == self.whole.device_set and self._is_ours(sharding)

    def _is_ours(self, sharding: Any) -> bool:
        return sharding.mesh == self.mesh if isinstance(sharding, NamedSharding) else len(self.devices) > 1

    def constrained(self, array: Array, sharding: Any) -> Array:
        return lax.with_sharding_constraint(array, sharding)

    def put(self, values: Sequence[Array], shardings: Sequence[Any]) -> list[Array]:
        if self.hosts == 1:
            return super().put(values, shardings)
        with jax.enable_x64(True):  # `device_put` would first compare the value with those of all other hosts.
            pairs = zip(values, shardings, strict=True)
            return [jax.make_array_from_callback(each.shape, sharding, each.__getitem__) for each, sharding in pairs]

    def fetch(self, values: Sequence[Array]) -> list[np.ndarray[Any, Any]]:
        """An array that lies on several hosts is first gathered, for which all of them must read it."""
        return super().fetch([self._gathered(each) if self._is_remote(each) else each for each in values])

    def _is_remote(self, array: Array) -> bool:
        return isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated)

    def _gathered(self, array: Array) -> Array:
        with jax.enable_x64(True):
            return jax.jit(_same, out_shardings=self.whole)(array)

    def _lying(self, result: Form, weights: Shapes | None) -> Any:
        """A host that alone logs or prints a result would hang if that were split."""
        is_small = weights is not None and result.shape not in weights and result.nbytes <= _READABLE_BYTES
        return self.whole if not result.shape or not result.nbytes or (is_small and self.hosts > 1) else None

    def _plain(self, sharding: Any) -> Any:
        if not isinstance(sharding, NamedSharding):
            return self.whole if sharding.is_fully_replicated else sharding
        spec = tuple(() if axes is None else (axes,) if isinstance(axes, str) else axes for axes in sharding.spec)
        return self.sharding(spec, [0] * len(spec))


class JaxMeshEngine(JaxEngine, MeshEngine):
    splits_joined_rows = True
    _target: MeshTarget

    def __init__(self, devices: Sequence[Any], mesh: Mapping[str, int]) -> None:
        super().__init__(MeshTarget(devices, mesh))

    def upload(self, tensors: Sequence[Tensor], layouts: Sequence[Layout] = ()) -> list[Tensor]:
        shardings = [
            self._sharding_of(layout) if isinstance(layout, Tensor) else self._target.sharding(layout, tensor.shape)
            for tensor, layout in zip(tensors, layouts, strict=False)
        ]
        return transfers.upload(tensors, shardings)

    def spread(self, tensor: Tensor, spec: Spec) -> Tensor:
        if not any(spec) or tensor.requires_grad or tensor.layout != torch.strided:
            return tensor
        if tensor.is_cpu:
            return self.upload([tensor], [spec])[0]
        if not self.is_whole(tensor):
            return tensor
        array = tensors.holder(tensors.value_of(tensor)).array
        if array is not None and tensors.is_whole_storage(tensor):  # A program for this would be one more launch.
            return self.upload(self.download([tensor]), [spec])[0]
        return constrained(tensor, self._target.sharding(spec, tensor.shape))

    def upload_parts(self, parts: Sequence[Tensor], axis: str) -> list[Tensor] | None:  # type: ignore[override]
        where = self._target
        (first, ways), *_ = where.mesh.shape.items()
        if first != axis or ways % where.hosts or any(len(t) % (ways // where.hosts) or not t.numel() for t in parts):
            return None
        uploaded = []
        for part in parts:
            shape = (len(part) * where.hosts, *part.shape[1:])
            form = tensors.form_of(shape, part.dtype, where.sharding(((axis,),), shape))
            with jax.enable_x64(True):
                array = jax.make_array_from_process_local_data(form.sharding, arrays.from_tensor(part), shape)
            uploaded.append(tensors.new(Value(form, array), form.layout))
        return uploaded

    def is_whole(self, tensor: Tensor) -> bool:
        return not tensors.is_own(tensor) or not self._target.is_split(tape.sharding_of(tensors.value_of(tensor)))

    def gathering(self, weights: Sequence[Tensor]) -> AbstractContextManager[None]:
        return gathers.whole_within(weights)

    def combined(self, grads: Sequence[Tensor], parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        return [constrained(grad, self._sharding_of(model)) for grad, model in zip(grads, parameters, strict=True)]

    def save_planner(self) -> Any:
        from sparkgap.engines.jax.shards import ShardPlanner

        return ShardPlanner()

    def _sharding_of(self, tensor: Tensor) -> Any:
        is_split = not self.is_whole(tensor) and tensors.is_whole_storage(tensor)
        return tape.sharding_of(tensors.value_of(tensor)) if is_split else self._target.whole


def automatic(mesh: Mapping[str, int]) -> tuple[Any, ...]:
    """The type of axes along which XLA, and not the program, decides how values lie."""
    return (AxisType.Auto,) * len(mesh)


def constrained(tensor: Tensor, sharding: Any) -> Tensor:
    return functions.apply(_constrain, [tensor], sharding=sharding)[0]


def _constrain(array: Array, sharding: Any) -> list[Array]:
    return [target.current.constrained(array, sharding)]


def _same(array: Array) -> Array:
    return array
