"""An engine that notes the programs of a step, lowered for TPUs. Without values, it holds and runs nothing."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from torch import Tensor

from sparkgap.engines import host
from sparkgap.engines.base import Layout, TensorFunction
from sparkgap.engines.exported import Held, Program, bytes_per_chip
from sparkgap.engines.jax import arrays, tape, target, tensors, transfers
from sparkgap.engines.jax.arrays import Array
from sparkgap.engines.jax.engine import JaxEngine
from sparkgap.engines.jax.mesh import JaxMeshEngine, MeshTarget, automatic
from sparkgap.engines.jax.target import Executable, Shapes, Target
from sparkgap.engines.jax.tensors import Form
from sparkgap.engines.lazy import bounds

_TPU = ("tpu",)
_SETTING_BYTES = 64
"""Before training, Lightning computes with a few numbers on the device, such as a loader's length."""


class _DryTarget(MeshTarget):
    """A mesh without devices. If there are values, one device of the host computes them."""

    is_lasting = is_plain_cpu = False

    def __init__(self, device: Any, mesh: Mapping[str, int], held: Callable[[], list[Held]], with_values: bool) -> None:
        self.devices, self.hosts, self.is_mesh = [device], 1, math.prod(mesh.values()) > 1
        self.platform = device.platform if with_values else "tpu"
        self.mesh = AbstractMesh(tuple(mesh.values()), tuple(mesh), automatic(mesh))
        self.whole = NamedSharding(self.mesh, PartitionSpec())
        self.programs: list[Program] = []
        self.with_values, self.reads_zeros = with_values, False
        self._host = Target([device])
        self._held = held

    def holds(self, sharding: Any) -> bool:
        return isinstance(sharding, NamedSharding) and sharding.mesh == self.mesh

    def is_split(self, sharding: Any) -> bool:
        return self.holds(sharding) and any(sharding.spec)

    def staged(self, tensor: Tensor) -> Array:
        is_setting = not (self.reads_zeros or tensor.is_meta) and tensor.nbytes <= _SETTING_BYTES
        if self.with_values or is_setting or tape.current.is_scratch:
            return super().staged(tensor)
        return jax.ShapeDtypeStruct(tuple(tensor.shape), arrays.numpy_dtype(tensor.dtype))

    def put(self, values: Sequence[Array], shardings: Sequence[Any]) -> list[Array]:
        return list(values)

    def fetch(self, values: Sequence[Array]) -> list[np.ndarray[Any, Any]]:
        if self._knows(values):
            return self._host.fetch(values)
        if not self.reads_zeros:
            raise RuntimeError("A tensor without values is read before training starts.")
        return [np.zeros(each.shape, each.dtype) for each in values]

    def try_out(self, function: Callable[..., Any], kinds: Sequence[Any]) -> None:
        with arrays.settings():
            jax.jit(function, in_shardings=self.whole).trace(*kinds).lower(lowering_platforms=_TPU)

    def compile(
        self,
        function: Callable[..., Sequence[Array]],
        forms: Sequence[Form],
        origins: Sequence[int],
        donated: Collection[int],
        results: Sequence[Form],
        weights: Shapes | None = None,
        early: Sequence[int] = (),
    ) -> Executable:
        given, wanted = self._shardings(forms, origins, results, weights)
        with arrays.settings():
            text = target.traced(function, forms, given, wanted, donated).lower(lowering_platforms=_TPU).as_text()
        aliases = {origin: index for index, origin in enumerate(origins) if origin in donated}
        pairs = zip(forms, given, strict=True)
        size = sum(math.prod(sharding.shard_shape(form.shape)) * form.dtype.itemsize for form, sharding in pairs)

        def note(*arguments: Array) -> list[Array]:
            self.programs.append(Program(text, None, aliases, self._idle_bytes(arguments), size))
            if self._knows(arguments):
                return self._host.compile(function, forms, origins, donated, results, weights)(list(arguments))
            return list(map(target.abstract, results))

        return Executable(self, note, {}, list(map(target.placed, results, [s or self.whole for s in wanted])))

    def _knows(self, values: Sequence[Array]) -> bool:
        is_abstract = self.reads_zeros or any(isinstance(each, jax.ShapeDtypeStruct) for each in values)
        return self.with_values or not is_abstract

    def _idle_bytes(self, arguments: Sequence[Array]) -> int:
        used = set(map(id, arguments))
        return sum(
            bytes_per_chip(tensor, spec, self.mesh.shape)
            for tensor, spec, stays in self._held()
            if stays and not tensors.value_of(tensor).tape and id(tensors.value_of(tensor).array) not in used
        )


class DryEngine(JaxMeshEngine):
    runs_programs = False
    _target: _DryTarget

    def __init__(self, device: Any, mesh: Mapping[str, int], held: Callable[[], list[Held]], with_values: bool) -> None:
        JaxEngine.__init__(self, _DryTarget(device, mesh, held, with_values))
        self.programs = self._target.programs
        self._held, self._on_host = held, host.computed.total()

    @contextmanager
    def activated(self, debug: bool = False, on_host_read: Callable[[], None] | None = None) -> Iterator[None]:
        with super().activated(debug, on_host_read), nullcontext() if self._target.with_values else bounds.collecting():
            yield

    @contextmanager
    def reading_zeros(self) -> Iterator[None]:
        self._target.reads_zeros = True
        yield

    def upload(self, tensors: Sequence[Tensor], layouts: Sequence[Layout] = ()) -> list[Tensor]:
        return transfers.upload(tensors)

    def gathering(self, weights: Sequence[Tensor]) -> AbstractContextManager[None]:
        return nullcontext() if self._target.with_values else super().gathering(weights)

    def combined(self, grads: Sequence[Tensor], parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        return grads if self._target.with_values else super().combined(grads, parameters)

    def compile(
        self, function: TensorFunction, inputs: Sequence[Tensor], keep: Collection[int] = (), early: int = 0
    ) -> TensorFunction:
        self.flush()
        program = super().compile(function, inputs, keep)

        def launch(inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
            self.flush()
            return program(inputs)

        return launch

    def flush(self) -> None:
        """Afterwards, what training holds lies as it would on the mesh."""
        if not self._target.with_values and host.computed.total() > self._on_host:
            raise RuntimeError("An operator runs on the host, where its result depends on values.")
        super().flush()
        for tensor, spec, _ in self._held():
            if tensors.is_own(tensor) and tensors.is_whole_storage(tensor):
                value = tensors.value_of(tensor)
                value.form = target.placed(value.form, self._target.sharding(spec, tensor.shape))
