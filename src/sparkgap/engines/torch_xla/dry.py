"""An engine that notes the programs of a step as StableHLO. Unless it is given values, it holds and runs nothing."""

import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
import torch_xla.core.xla_model as xm
from torch import Tensor
from torch_xla.experimental.stablehlo_custom_call import stablehlo_custom_call

from sparkgap.cluster.spec import Spec
from sparkgap.core.torch_private import storage_id
from sparkgap.engines.base import Layout, TensorFunction
from sparkgap.engines.exported import PIN, Held, Program, bytes_per_chip
from sparkgap.engines.lazy import bounds
from sparkgap.engines.torch_xla import private, program, reads
from sparkgap.engines.torch_xla.engine import XLAEngine


class DryEngine(XLAEngine):
    """It traces for one device, since a placeholder cannot be sharded. Each program carries its arguments' specs."""

    runs_programs = False

    def __init__(self, mesh: Mapping[str, int], held: Callable[[], list[Held]], with_values: bool) -> None:
        super().__init__(0)
        self.programs: list[Program] = []
        self.with_values = with_values
        self.traced_specs: dict[int, Spec] = {}
        """By the `id` of each stand-in of the program that is being traced."""
        self._mesh, self._held = mesh, held
        self._is_host, self._is_mesh = False, math.prod(mesh.values()) > 1
        self._before: dict[int, int] = {}

    @contextmanager
    def activated(self, debug: bool = False, on_host_read: Callable[[], None] | None = None) -> Iterator[None]:
        with super().activated(debug, on_host_read), nullcontext() if self.with_values else bounds.collecting():
            yield

    @contextmanager
    def reading_zeros(self) -> Iterator[None]:
        with mock.patch.object(reads, "substitute", None if self.with_values else _zeros_like):
            yield

    def _send(self, tensors: Sequence[Tensor], layouts: Sequence[Layout] = ()) -> list[Tensor]:
        if self.with_values:
            return super()._send(tensors)
        return [self.placeholder(tensor.shape, tensor.dtype) for tensor in tensors]

    def download(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return super().download(tensors) if self.with_values else list(map(_zeros_like, tensors))

    def is_whole(self, tensor: Tensor) -> bool:
        return not any(any(held.spec) for held in self._held() if held.tensor is tensor)

    def spec_of(self, tensors: Sequence[Tensor]) -> list[Spec]:
        return self._specs([storage_id(tensor) for tensor in tensors])

    def _specs(self, storages: Sequence[int | None]) -> list[Spec]:
        by_storage = {storage_id(each.tensor): each.spec for each in self._held() if any(each.spec)}
        return [by_storage.get(storage or 0, ()) for storage in storages]

    def combined(self, grads: Sequence[Tensor], parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        return list(map(self._pinned, grads, parameters))

    def _pinned(self, tensor: Tensor, model: Tensor) -> Tensor:
        if id(model) not in self.traced_specs or self.with_values or not self._is_mesh:
            return tensor
        spec = json.dumps(self.traced_specs[id(model)])
        return stablehlo_custom_call([tensor], PIN, [list(tensor.shape)], [tensor.dtype], backend_config=spec)

    def compile(
        self, function: TensorFunction, inputs: Sequence[Tensor], keep: Collection[int] = (), early: int = 0
    ) -> TensorFunction:
        return _DryProgram(self, function, inputs, keep)

    def flush(self) -> None:
        whole = {storage_id(t): t.detach() for t, _, _ in self._held() if t.nbytes == t.untyped_storage().nbytes()}
        waits = private.graphs.refresh_views(list(whole.values()))
        if changed := [storage for storage, is_waiting in zip(whole, waits, strict=True) if is_waiting]:
            results = [whole[storage] for storage in changed]
            arguments = [(self._before.get(number), value) for number, value in private.graphs.graph_inputs(results)]
            aliases = {
                index: changed.index(storage) for index, (storage, _) in enumerate(arguments) if storage in changed
            }
            self.note(xm.get_stablehlo(results), arguments, aliases)
        if not self.with_values:
            private.graphs.discard_pending(self.device)
            self._clean_at = private.graphs.tensors_made()
        super().flush()
        self.mark()

    def mark(self) -> None:
        """Remember under which ids the present values will be parameters of a traced graph."""
        self._before = {private.graphs.tensor_id(held.tensor): storage_id(held.tensor) for held in self._held()}

    def note(self, text: str, arguments: Sequence[tuple[int | None, Tensor]], aliases: dict[int, int]) -> None:
        """Each argument is the storage of the tensor that it stands for, if known, and a tensor of its shape."""
        held, used = self._held(), {storage for storage, _ in arguments}
        specs = self._specs([storage for storage, _ in arguments])
        idle = sum(
            bytes_per_chip(t, spec, self._mesh) for t, spec, stays in held if stays and storage_id(t) not in used
        )
        size = sum(bytes_per_chip(like, spec, self._mesh) for (_, like), spec in zip(arguments, specs, strict=True))
        self.programs.append(Program(text, specs, aliases, idle, size))


class _DryProgram(program.XLAProgram):
    _engine: DryEngine

    def _stand_ins(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[int]]:
        stand_ins, identifiers = super()._stand_ins(inputs)
        self._engine.traced_specs = dict(zip(map(id, stand_ins), self._engine.spec_of(inputs), strict=True))
        return stand_ins, identifiers

    def _build(self, results: Sequence[Tensor], donors: Sequence[Tensor]) -> bytes:
        self._engine.traced_specs = {}
        self._text = xm.get_stablehlo(list(results))
        self._kinds = [(results[index].shape, results[index].dtype) for index in self._unshuffle]
        return super()._build(results, donors) if self._engine.with_values else b""

    def _run(self, inputs: Sequence[Tensor]) -> list[Tensor | None]:
        if self._key is None:
            return super()._run(inputs)
        engine, ready = self._engine, self._ready(inputs)
        values = [*ready, *self._constants, *[torch.empty((), dtype=torch.int64, device="cpu")] * len(self.draws)]
        arguments = [(storage_id(values[position]), values[position]) for position in self._arguments]
        aliases = {
            self._arguments.index(position): self._unshuffle[index]
            for index, position in enumerate(self._mutated)
            if position in self._donated and position in self._arguments
        }
        engine.note(self._text, arguments, aliases)
        if engine.with_values:
            outputs = super()._run(inputs)
        else:
            results = iter([engine.placeholder(*kind) for kind in self._kinds[len(self._mutated) :]])
            outputs = [next(results) if returned else None for returned in self._returned]
        engine.mark()
        return outputs


def _zeros_like(tensor: Tensor) -> Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
