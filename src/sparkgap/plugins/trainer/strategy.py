"""The Trainer's strategy for one XLA device."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from .. import lightning_private, placement, random_state
from ..batches import upload_batch
from ..namespace import (
    FOR_TRAINER,
    Accelerator,
    CheckpointIO,
    Precision,
    SIGTERMException,
    SingleDeviceStrategy,
    Trainer,
    rank_zero_info,
)
from ..one_device import OneDevice
from . import hooks, preemption, progress, resume
from .module_steps import EvaluationSteps
from .precision import XLAPrecision
from .training import TrainingSteps


class SingleDeviceXLAStrategy(OneDevice, SingleDeviceStrategy):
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

    exported_by = (FOR_TRAINER,)
    _precision_class = XLAPrecision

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
        self._steps: TrainingSteps | None = None
        self._evaluations: dict[str, EvaluationSteps] = {}
        self._resumed_state: dict[str, Any] | None = None
        self._has_saved = False

    @property
    @override
    def precision_plugin(self) -> Precision:
        return self._precision_plugin or self._flag_precision

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        self._precision_plugin = self._precision_to_hold(plugin, self._precision_plugin)

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        self._start()

    @override
    def setup(self, trainer: Trainer) -> None:
        session = self._start()
        session.watch.show_compiling = partial(progress.showing_compile, trainer)
        self._cleanup.enter_context(lightning_private.without_inference_mode(trainer))
        self._cleanup.enter_context(
            lightning_private.timing_fetches(trainer, session.watch.start_fetch, session.watch.end_fetch)
        )
        super().setup(trainer)
        if trainer.state.fn == "fit":
            self._steps = self._cleanup.enter_context(
                TrainingSteps(session, trainer, SingleDeviceXLAStrategy).attached()
            )

    @override
    def model_to_device(self) -> None:
        assert self.model is not None
        placement.to_device(self.model, self._start().runtime)

    @override
    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        # Weights are drawn on the host, so that a seed gives the same model as on the CPU.
        with super().tensor_init_context(empty_init), torch.device("cpu"):
            yield

    @override
    def teardown(self) -> None:
        try:
            if self._session and self.lightning_module is not None:
                self._session.watch.settle_between_steps()
                placement.to_host(self.lightning_module, self.optimizers, self._session.runtime)
                self._session.watch.settle("work for the move to the host")
            super().teardown()
        finally:
            self._steps = self._resumed_state = None
            self._evaluations, self._has_saved = {}, False
            self._stop()

    @override
    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        module = self.lightning_module
        steps = self._steps if module is not None and module.trainer.training else None
        uploaded = None
        if self._runtime and module is not None and device is None and not hooks.batch_transfer(module.trainer):
            uploaded = upload_batch(batch, self._runtime, steps.forecast() if steps else ())
        if steps:
            steps.log_previous_batch()
        if uploaded is None or module is None:
            return super().batch_to_device(batch, device, dataloader_idx)
        return lightning_private.after_batch_transfer(module, uploaded, dataloader_idx)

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
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        checkpoint = self._on_host(checkpoint)
        if "optimizer_states" in checkpoint and self.lightning_module is not None:
            checkpoint = {**checkpoint, random_state.KEY: resume.capture(self.lightning_module.trainer)}
        self._has_saved = self._runtime is not None
        super().save_checkpoint(checkpoint, filepath, storage_options)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        if not self._has_saved:  # The Tuner saves and reloads within one run, which is no resume.
            self._resumed_state = random_state.read(checkpoint)

    @override
    def on_train_start(self) -> None:
        state, self._resumed_state = self._resumed_state, None
        if state and self.lightning_module is not None:
            resume.restore(self.lightning_module.trainer, state, self._start().runtime, self._cleanup)

    @override
    def on_exception(self, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException) and self._steps and self.lightning_module is not None:
            preemption.save_for_resuming(self.lightning_module.trainer)

    @override
    def on_train_end(self) -> None:
        if verdict := self._start().watch.verdict():
            rank_zero_info(f"sparkgap: {verdict}")

    def _evaluate(self, name: str, context: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self.lightning_module is not None
        if name not in self._evaluations:
            self._evaluations[name] = EvaluationSteps(self._start(), self.lightning_module.trainer, name, context)
            self._cleanup.callback(self._evaluations[name].release)
        return self._evaluations[name].step(args, kwargs, partial(getattr(super(), name), *args, **kwargs))


def auto_strategy() -> SingleDeviceXLAStrategy | str:
    """The strategy for the chip that is attached, or `"auto"`, which leaves the choice to the Trainer."""
    return SingleDeviceXLAStrategy._for_attached_chip() or "auto"
