"""The front end of every strategy for Fabric."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar
from unittest import mock

import torch
from torch.nn import Module
from torch.optim import Optimizer
from typing_extensions import override

from sparkgap.state import agreement, optimizer_state, random_state

from ..batches import Uploading
from ..namespace import FOR_FABRIC, FabricPrecision, FabricStrategy, fabric
from ..private import wrappers
from ..run import Run
from ..strategy import DeviceStrategy
from ..topology.mesh import Mesh
from .plain import PlainSteps


class LoopStrategy(DeviceStrategy, FabricStrategy):
    exported_by = (FOR_FABRIC,)
    _plugins: ClassVar[Any] = fabric.plugins
    _precision_attribute = "precision"
    _of_run = ("_run", "_steps")
    _steps: Any = None

    @property
    @override
    def precision(self) -> FabricPrecision:
        return self._precision or self._flag_precision

    @precision.setter
    def precision(self, plugin: FabricPrecision | None) -> None:
        self._precision = self._precision_to_hold(plugin)

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        self._start()

    @override
    def teardown(self) -> None:
        try:
            super().teardown()
        finally:
            self._stop()

    @override
    def tensor_init_context(self) -> AbstractContextManager[Any]:
        if self.accelerator.backend.always_compiles:
            self._start().engine.set_random_state(None)
        return super().tensor_init_context()

    @override
    def module_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[Any]:
        # Weights are drawn on the host, so that a seed gives the same model as on the CPU.
        stack = ExitStack()
        stack.enter_context(super().module_init_context(empty_init))
        stack.enter_context(torch.device("cpu"))
        return stack

    @override
    def module_to_device(self, module: Module) -> None:
        self._topology.place(module, self._start().engine)

    @override
    def setup_module(self, module: Module) -> Any:
        self._start()
        self._steps.adopt(module, self.precision)
        if reducer := self._reducer:
            reducer.adopt(module)
            return module
        if self._topology.keeps_model:
            self.module_to_device(module)
        else:
            module = super().setup_module(module)
        return self.accelerator.backend.compiled(module) if self.compile and not self.replay else module

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._topology.adopt(optimizer, self._start().engine)
        return optimizer

    @override
    def process_dataloader(self, dataloader: Any) -> Any:
        if not isinstance(mesh := self._topology, Mesh):
            return dataloader
        engine = self._start().engine
        return Uploading(
            mesh.loader(dataloader, engine, may_split=True, may_upload=True, is_training=True), engine, mesh
        )

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        self._start()
        return self._steps.optimizer_step(optimizer, partial(super().optimizer_step, optimizer, **kwargs), bool(kwargs))

    @override
    def clip_gradients_norm(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self._topology.whole(super().clip_gradients_norm(*args, **kwargs))

    @override
    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return self._topology.reduce(self._stock.all_reduce, tensor, group, reduce_op)

    @override
    def save_checkpoint(
        self,
        path: str | Path,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        engine = self._run.engine if self._run else None
        if engine:
            engine.flush()  # Work that is waiting may draw random numbers.
        checkpoint = wrappers.fabric_checkpoint(self, state, filter)
        if _is_resumable(state):
            checkpoint[random_state.KEY] = random_state.combine(self._topology.gather(random_state.capture(engine)))
        self._write(checkpoint, path, storage_options)

    @override
    def load_checkpoint(
        self, path: str | Path, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        read, entry = partial(self._read, path, weights_only), None
        if _is_resumable(state):
            checkpoint = agreement.resume_alike(self._topology.gather, path, read)
            entry = random_state.read(checkpoint, self.global_rank, self.world_size, path)  # type: ignore[attr-defined]
        elif isinstance(state, Module | Optimizer):  # `load_raw` may be called on one rank alone.
            checkpoint = read()
        else:
            checkpoint, _ = agreement.together(self._topology.gather, read)
        if self._run and isinstance(state, Optimizer):
            checkpoint = self._topology.loadable(checkpoint, state, self._run.engine)
        given = state if isinstance(state, dict) else {"": state}
        optimizers = {key: value for key, value in given.items() if isinstance(value, Optimizer)}
        for key in optimizers.keys() & checkpoint.keys() if self._run else ():
            checkpoint[key] = self._topology.loadable(checkpoint[key], optimizers[key], self._start().engine)
        with (
            # Lightning reads and applies in one method, and the ranks have to agree in between.
            mock.patch.object(self, "_checkpoint_io", SimpleNamespace(load_checkpoint=lambda *_, **__: checkpoint)),
            optimizer_state.checking(optimizers.values(), path),
        ):
            remainder = super().load_checkpoint(path, state, strict, weights_only)
        if self._run:
            self._run.engine.flush()
        if entry:
            random_state.restore(entry, self._start().engine)
        if state:
            remainder.pop(random_state.KEY, None)
        return remainder

    @override
    def _start(self) -> Run:
        run = super()._start()
        if self._steps is None and run.session:
            from .steps import FabricSteps

            hosts = self._topology.hosts
            self._steps = FabricSteps(run.session, is_one_host=hosts is None or hosts.count == 1)
            run.cleanup.callback(self._steps.release)
            if run.session.reducer:
                run.cleanup.enter_context(wrappers.blocking_sync_with(self, run.session.reducer.blocked))
        elif self._steps is None:
            self._steps = PlainSteps(run, self.accelerator.backend.is_lazy())
            if self._topology.keeps_model:  # Whole gradients would take the memory that sharding saves.
                run.cleanup.enter_context(wrappers.blocking_sync_with(self, nullcontext))
        return run


def _is_resumable(state: Any) -> bool:
    """Weights alone are saved as they are, so that any `load_state_dict` accepts the file."""
    return isinstance(state, dict) and any(isinstance(value, Optimizer) for value in state.values())
