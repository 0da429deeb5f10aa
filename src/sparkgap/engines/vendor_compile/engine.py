"""One started device whose steps are replayed through its vendor's compiler."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from sparkgap.core import torch_tracing
from sparkgap.engines.base import Rehearsal, ReplayEngine, TensorFunction
from sparkgap.engines.eager import EagerEngine
from sparkgap.engines.lazy import bounds, inference, recompute
from sparkgap.engines.vendor_compile import tracing
from sparkgap.engines.vendor_compile.program import Compiler, Program


class CompilingEngine(EagerEngine, ReplayEngine):
    is_lazy = False

    def __init__(self, device: torch.device, vendor: Any, compiler: Compiler) -> None:
        super().__init__(device, vendor)
        self.name, self._compiler = compiler.backend, compiler

    @contextmanager
    def activated(self, debug: bool = False, on_host_read: Callable[[], None] | None = None) -> Iterator[None]:
        with inference.autograd_state(), inference.as_no_grad():
            try:
                yield
                self.download([])
            finally:
                bounds.pending.clear()

    def download(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if checks := list(bounds.pending):
            bounds.judge(checks, super().download([check.extremes for check in checks]))
        return super().download(tensors)

    def stream_position(self) -> Tensor:
        return self.random_state()

    def set_stream_position(self, position: Tensor) -> None:
        self.set_random_state(position)

    def rehearse(self, function: TensorFunction, inputs: Sequence[Tensor]) -> Rehearsal:
        with bounds.collecting():
            traced = tracing.trace(function, inputs, self.device)
        return Rehearsal(traced.returned, traced.mutated)

    def compile(
        self, function: TensorFunction, inputs: Sequence[Tensor], keep: Collection[int] = (), early: int = 0
    ) -> TensorFunction:
        program = Program(function, inputs, self.device, self._compiler)

        def launch(tensors: Sequence[Tensor]) -> Sequence[Tensor | None]:
            if bounds.is_overdue():
                self.download([])
            return program(tensors)

        return launch

    def placeholder(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def fill(self, target: Tensor, value: Tensor) -> None:
        self.fill_all([target], [value])

    def fill_all(self, targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        if targets:
            torch_tracing.copy_each([target.data for target in targets], list(values))

    def new_compiles(self) -> list[float]:
        times, self._compiler.seconds = self._compiler.seconds, []
        return times

    def new_cpu_operators(self) -> dict[str, int]:
        """The vendors do not tell."""
        return {}

    def recomputed(self, region: Callable[..., Sequence[Any]], *args: Any, **options: Any) -> Sequence[Any]:
        if tracing.is_tracing():
            options.update(context_fn=tracing.drawing_once, preserve_rng_state=False)
        return recompute.recomputed(lambda _: None, region, *args, **options)
