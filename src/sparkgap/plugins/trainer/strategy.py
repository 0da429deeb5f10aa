"""What the Trainer's strategies have in common: placement, checkpoints, resuming and SIGTERM."""

import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from typing_extensions import override

from sparkgap.state import agreement, optimizer_state, placement, random_state

from .. import lightning_private
from ..namespace import FOR_TRAINER, Precision, SIGTERMException, Strategy, Trainer
from ..strategy import DeviceStrategy
from . import preemption, resume


class TrainerStrategy(DeviceStrategy, Strategy):
    exported_by = (FOR_TRAINER,)
    _precision_attribute = "precision_plugin"
    _resumed_state: dict[str, Any] | None = None
    _has_saved: bool | None = None
    _fitter: Trainer | None = None
    _got_sigterm: bool | None = None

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
        if not trainer.ckpt_path:  # A rank that has found a checkpoint is waiting in `load_checkpoint`.
            agreement.resume_alike(self._of_all_ranks, None, lambda: None)
        self._cleanup.enter_context(lightning_private.without_inference_mode(trainer))
        if trainer.world_size > 1:
            self._cleanup.enter_context(lightning_private.noting_sigterm(trainer, partial(self._note_sigterm, trainer)))
        super().setup(trainer)
        if trainer.state.fn == "fit":
            self._for_this_run("_fitter", trainer)
            self._cleanup.enter_context(lightning_private.stopping_between_steps(trainer, self._end_batch))

    @override
    def model_to_device(self) -> None:
        assert self.model is not None
        self._place(self.model)

    @override
    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        # Weights are drawn on the host, so that a seed gives the same model as on the CPU.
        with super().tensor_init_context(empty_init), torch.device("cpu"):
            yield

    @override
    def teardown(self) -> None:
        try:
            self._model_to_host()
            super().teardown()
        finally:
            self._stop()

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        if self._device:
            self._device.cut()  # Work that is waiting may draw random numbers.
        if "optimizer_states" in checkpoint and self.lightning_module is not None:
            entry = resume.capture(self.lightning_module.trainer, self._device or self._last_device())
            checkpoint = {**checkpoint, random_state.KEY: random_state.combine(self._of_all_ranks(entry))}
        self._for_this_run("_has_saved", self._device is not None)
        self._write(checkpoint, filepath, storage_options)

    @override
    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        read = partial(self._read, checkpoint_path, weights_only)
        is_resume = checkpoint_path == self._resumed_path  # The user may read on one rank.
        return agreement.resume_alike(self._of_all_ranks, checkpoint_path, read) if is_resume else read()

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        with optimizer_state.checking(self.optimizers, self._resumed_path):
            super().load_optimizer_state_dict(checkpoint)
        if not self._has_saved and self._fitter:  # The Tuner saves and reloads within one run, which is no resume.
            place = self._fitter.global_rank, self._fitter.world_size
            entry = random_state.read(checkpoint, *place, self._resumed_path, needs_position=True)
            self._for_this_run("_resumed_state", entry)

    @override
    def on_train_start(self) -> None:
        state, self._resumed_state = self._resumed_state, None
        if state and self._fitter:
            resume.restore(self._fitter, state, self._start(), self._cleanup)

    @override
    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        if isinstance(exception, SIGTERMException) and self._fitter:
            preemption.save_for_resuming(self._fitter)

    @property
    def _resumed_path(self) -> str | Path | None:
        with suppress(RuntimeError):  # The module has no Trainer yet.
            return None if self.lightning_module is None else self.lightning_module.trainer.ckpt_path
        return None

    def _model_to_host(self) -> None:
        if self._device and self.lightning_module is not None:
            placement.to_host(self.lightning_module, self.optimizers, self._device)

    def _note_sigterm(self, trainer: Trainer) -> None:
        if self._fitter:
            self._for_this_run("_got_sigterm", True)
            return
        # Ranks may evaluate different numbers of batches, so there is no point at which to agree.
        lightning_private.act_on_sigterm(trainer)
        if self.launcher:
            self.launcher.kill(signal.SIGTERM)

    def _end_batch(self, next_is_batch: Callable[[], bool]) -> None:
        """All ranks stop after the same batch, whichever of them got the signal."""
        trainer = self._fitter
        if trainer and trainer.world_size > 1 and self.reduce_boolean_decision(bool(self._got_sigterm), all=False):
            lightning_private.act_on_sigterm(trainer)
