"""The Trainer's strategies for XLA devices."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from sparkgap.state import placement

from .. import lightning_private
from ..batches import upload_batch
from ..namespace import (
    Accelerator,
    CheckpointIO,
    ParallelStrategy,
    Precision,
    SingleDeviceStrategy,
    Trainer,
    rank_zero_info,
)
from ..spmd import OnXLAMesh
from ..xla import OneXLADevice, OnXLA
from . import hooks, progress
from .module_steps import EvaluationSteps
from .precision import XLAPrecision
from .strategy import TrainerStrategy
from .training import TrainingSteps


class ReplayingStrategy(OnXLA, TrainerStrategy):
    """Hands each step to the replay engine."""

    _precision_class = XLAPrecision
    _steps: TrainingSteps | None = None
    _evaluations: dict[str, EvaluationSteps] | None = None

    @override
    def setup(self, trainer: Trainer) -> None:
        session = self._started_session()
        session.watch.show_compiling = partial(progress.showing_compile, trainer)
        self._cleanup.enter_context(
            lightning_private.timing_fetches(trainer, session.watch.start_fetch, session.watch.end_fetch)
        )
        super().setup(trainer)
        self._for_this_run("_evaluations", {})
        if trainer.state.fn == "fit":
            steps = TrainingSteps(session, trainer, ReplayingStrategy)
            self._for_this_run("_steps", self._cleanup.enter_context(steps.attached()))

    @override
    def _model_to_host(self) -> None:
        with self._blaming("work for the move to the host"):
            super()._model_to_host()

    @override
    def _end_batch(self, next_is_batch: Callable[[], bool]) -> None:
        assert self._steps
        self._steps.end_batch(next_is_batch)
        super()._end_batch(next_is_batch)

    @override
    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        module = self.lightning_module
        steps = self._steps if module is not None and module.trainer.training else None
        uploaded = None
        if self._session and module is not None and device is None and not hooks.batch_transfer(module.trainer):
            uploaded = upload_batch(batch, self._session.runtime, steps.forecast() if steps else ())
        if steps:
            steps.after_upload()
        if uploaded is None or module is None:
            return self._transfer_by_hooks(batch, device, dataloader_idx)
        return lightning_private.after_batch_transfer(module, uploaded, dataloader_idx)

    def _transfer_by_hooks(self, batch: Any, device: torch.device | None, dataloader_idx: int) -> Any:
        return super().batch_to_device(batch, device, dataloader_idx)

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        assert self._steps
        self._steps.start_batch()

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        plain_step = partial(super().training_step, *args, **kwargs)
        return self._steps.training_step(args, kwargs, plain_step) if self._steps else plain_step()

    @override
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        assert self._steps and self.lightning_module is not None
        if self._steps.backward(closure_loss):
            closure_loss = self.precision_plugin.post_backward(closure_loss, self.lightning_module)
            self.post_backward(closure_loss)
        else:
            closure_loss = super().backward(closure_loss, optimizer, *args, **kwargs)
        self._steps.after_backward()
        return closure_loss

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        assert self._steps
        return self._steps.optimizer_step(optimizer, closure, **kwargs)

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate("validation_step", self.precision_plugin.val_step_context, args, kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate("test_step", self.precision_plugin.test_step_context, args, kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate("predict_step", self.precision_plugin.predict_step_context, args, kwargs)

    @override
    def on_train_end(self) -> None:
        if verdict := self._started_session().watch.verdict():
            rank_zero_info(f"sparkgap: {verdict}")

    def _evaluate(self, name: str, context: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self.lightning_module is not None and self._evaluations is not None
        if name not in self._evaluations:
            self._evaluations[name] = EvaluationSteps(
                self._started_session(), self.lightning_module.trainer, name, context
            )
            self._cleanup.callback(self._evaluations[name].release)
        return self._evaluations[name].step(args, kwargs, partial(getattr(super(), name), *args, **kwargs))


class SingleDeviceXLAStrategy(OneXLADevice, ReplayingStrategy, SingleDeviceStrategy):
    """Train on one XLA device, replaying the training step as one compiled program.

    Args:
        device: An index, a string such as `"xla:1"`, or a `torch.device`. By default `Trainer(devices=...)` decides.
        accelerator: An `XLAAccelerator` (the default) or a `TPUAccelerator`.
        checkpoint_io: An `XLACheckpointIO` (the default), or a wrapper such as `AsyncCheckpointIO`.
        precision_plugin: An `XLAPrecision`. By default `Trainer(precision=...)` decides.
        debug: Print torch_xla's analysis of each compile and execution.
        replay: `True` replays where that is sound and traces elsewhere, `False` always traces, and `"require"`
            raises instead of tracing.
    """

    def __init__(
        self,
        device: int | str | torch.device | None = None,
        accelerator: Accelerator | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        debug: bool = False,
        replay: bool | Literal["require"] = True,
    ) -> None:
        super().__init__(device, accelerator, checkpoint_io, precision_plugin, debug, replay)


class XLAStrategy(OnXLAMesh, ReplayingStrategy, ParallelStrategy):
    """Train on all XLA devices of a host or a pod, with the results of one device on the global batch.

    Args:
        sharding: `"data"` keeps a copy of the model on each device. `"fsdp"` shards parameters, gradients and the
            optimizer's state.
        split_batches: Split each loader batch over the host's devices. By default, `batch_size` is per device.
        mesh: The size of each axis, such as `{"data": 2, "model": 2}`. The batch is split over `"data"`.
        rules: Patterns for parameters' names, each with the axis, or None, for each dimension.
        replay: As for `SingleDeviceXLAStrategy`, like the arguments after `state_dict_type`.
        state_dict_type: `"full"` saves one ordinary file, and `"sharded"` a directory of shards.
    """

    def __init__(
        self,
        sharding: Literal["data", "fsdp"] = "data",
        split_batches: bool = False,
        mesh: dict[str, int] | None = None,
        rules: dict[str, Sequence[Any]] | None = None,
        replay: bool | Literal["require"] = True,
        state_dict_type: Literal["full", "sharded"] = "full",
        accelerator: Accelerator | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        debug: bool = False,
    ) -> None:
        plugins = (accelerator, checkpoint_io, precision_plugin)
        super().__init__(sharding, split_batches, mesh, rules, replay, state_dict_type, *plugins, debug)

    @override
    def process_dataloader(self, dataloader: object) -> object:
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        options = (lightning_private.splits_loaders(trainer), not hooks.before_transfer(trainer), trainer.training)
        return lightning_private.noting_indices(dataloader, lambda loader: self._global_loader(loader, *options))

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return tensor

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        pairs = zip(checkpoint["optimizer_states"], self.optimizers, strict=False)
        states = [placement.saved_state_to_device(saved, optimizer, self._start()) for saved, optimizer in pairs]
        super().load_optimizer_state_dict({**checkpoint, "optimizer_states": states})

    @override
    def _transfer_by_hooks(self, batch: Any, device: torch.device | None, dataloader_idx: int) -> Any:
        batch = super()._transfer_by_hooks(batch, device, dataloader_idx)
        return self._mesh_runtime.spread(batch) if self._mesh_runtime and device is None else batch

    @override
    def _end_batch(self, next_is_batch: Callable[[], bool]) -> None:
        if self._fitter and self.world_size > 1:
            self._fitter.should_stop = self.reduce_boolean_decision(self._fitter.should_stop, all=False)
        super()._end_batch(next_is_batch)
