"""Fit a module for two steps on a runtime that only notes programs. The second step is what training would repeat."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from typing_extensions import override

from sparkgap.backends import xla
from sparkgap.cluster import batching
from sparkgap.cluster.sharding import Sharding
from sparkgap.cluster.spec import Spec
from sparkgap.engines.base import Engine
from sparkgap.engines.exported import Held, Refusal, Settings, Step, bytes_per_chip
from sparkgap.state import placement

from ..namespace import LightningModule, Trainer
from ..topology.single import OneOfHost
from .xla import SingleDeviceXLAStrategy

_BATCHES = 1000
"""The length of the pretended epoch, from which some schedules take theirs."""


class _Traced(Exception):
    pass


def trace_step(module: LightningModule, batch: Any, settings: Settings, with_values: bool) -> Step:
    strategy = _DryStrategy(Sharding(settings.sharding, settings.mesh, settings.rules, settings.chips), with_values)
    quiet: dict[str, Any] = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    precision: Any = settings.precision
    trainer = Trainer(strategy=strategy, precision=precision, max_epochs=1, limit_val_batches=0, **quiet)
    try:
        trainer.fit(module, torch.utils.data.DataLoader([batch] * _BATCHES, None, collate_fn=lambda batch: batch))  # type: ignore[arg-type]
    except _Traced as traced:
        return traced.args[0]._replace(report=strategy.report())
    raise Refusal(f"{type(module).__name__} stopped before its second training step, so there is no step to judge.")


class _Dry(OneOfHost):
    @override
    def start(self) -> Engine:
        return self._strategy._dry

    @override
    def place(self, module: Module, engine: Engine) -> None:
        try:
            specs = self._strategy._sharding.of_parameters(module)
        except ValueError as error:
            raise Refusal(str(error)) from error
        module.zero_grad()
        placement.to_device(module, engine, sources=("cpu", "meta"))
        self._strategy._specs = specs


class _DryStrategy(SingleDeviceXLAStrategy):
    _topology_class = _Dry

    def __init__(self, sharding: Sharding, with_values: bool) -> None:
        super().__init__()
        self._sharding, self._with_values = sharding, with_values
        self._specs: dict[int, Spec] | None = None
        self._batch: list[Tensor] = []
        self._dry: Any = xla.library().start_dry(sharding.mesh, self._held, with_values)

    @override
    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with super().tensor_init_context(empty_init), nullcontext() if self._with_values else torch.device("meta"):
            yield

    @override
    def teardown(self) -> None:
        self._stop()  # The module stays where it is, as moving it would give it memory.

    @override
    def on_train_start(self) -> None:
        self._cleanup.enter_context(self._dry.reading_zeros())

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        self._batch = [array for array in batching.arrays_in(batch) if isinstance(array, Tensor) and not array.is_cpu]
        self._dry.flush()
        self._dry.programs.clear()
        self._is_second = batch_idx > 0

    @override
    def _end_batch(self, next_is_batch: Callable[[], bool]) -> None:
        super()._end_batch(next_is_batch)
        if not self._is_second:
            return
        if not self._dry.programs:
            raise Refusal("training_step changes no parameter on the device, so there is no program to judge.")
        sizes = [
            sum(bytes_per_chip(tensor, spec, self._sharding.mesh) for tensor, spec, _ in held)
            for held in (self._parameters(), self._optimizer_state())
        ]
        raise _Traced(Step(self._dry.programs, self._sharding.mesh, sizes[0], sizes[1], None))

    def _parameters(self) -> list[Held]:
        assert self.lightning_module is not None and self._specs is not None
        return [Held(p, self._specs.get(id(p), ()), True) for p in self.lightning_module.parameters()]

    def _optimizer_state(self) -> list[Held]:
        return [
            Held(value, (self._specs or {}).get(id(parameter), ()) if value.shape == parameter.shape else (), True)
            for optimizer in self.optimizers
            for parameter, state in optimizer.state.items()
            for value in state.values()
            if isinstance(value, Tensor) and not value.is_cpu
        ]

    def _held(self) -> list[Held]:
        if self._specs is None or self.lightning_module is None:
            return []
        parameters = self._parameters()
        return [
            *parameters,
            *self._optimizer_state(),
            *(Held(p.grad, spec, True) for p, spec, _ in parameters if p.grad is not None),
            *(Held(buffer, (), True) for buffer in self.lightning_module.buffers() if not buffer.is_cpu),
            *(Held(tensor, self._sharding.of_batch(tensor.shape), False) for tensor in self._batch),
        ]
