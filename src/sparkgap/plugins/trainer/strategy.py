"""The front end of every strategy for the Trainer."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from sparkgap.engines.base import DeviceLost
from sparkgap.state import agreement, optimizer_state, placement, random_state

from ..namespace import FOR_TRAINER, Precision, SIGTERMException, Strategy, Trainer, pytorch, reset_seed
from ..private import loaders, loops, profilers
from ..profiler import XLAProfiler
from ..strategy import DeviceStrategy
from ..topology.mesh import Mesh
from . import fit, hooks
from .plain import PlainSteps


class TrainerStrategy(DeviceStrategy, Strategy):
    exported_by = (FOR_TRAINER,)
    _plugins: ClassVar[Any] = pytorch.plugins
    _precision_attribute = "precision_plugin"
    _of_run = ("_run", "_steps", "_fit")
    _steps: PlainSteps | None = None
    _fit: fit.Fit | None = None

    @property
    @override
    def precision_plugin(self) -> Precision:
        return self._precision_plugin or self._flag_precision

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        self._precision_plugin = self._precision_to_hold(plugin)

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        self._start()

    @override
    def setup_distributed(self) -> None:
        super().setup_distributed()
        reset_seed()

    @override
    def setup(self, trainer: Trainer) -> None:
        run = self._start()
        if not trainer.ckpt_path:  # A rank that has found a checkpoint is waiting in `load_checkpoint`.
            agreement.resume_alike(self._topology.gather, None, lambda: None)
        run.cleanup.enter_context(loops.without_inference_mode(trainer))
        self._fit = fit.Fit(trainer) if trainer.state.fn == "fit" else None
        if trainer.world_size > 1:
            on_sigterm = self._fit.note_sigterm if self._fit else partial(fit.stop_evaluating, trainer)
            run.cleanup.enter_context(loops.noting_sigterm(trainer, on_sigterm))
            if self._fit:
                on_requeue = partial(self._fit.note_requeue, bool(self._topology.hosts or self._topology.keeps_model))
                run.cleanup.enter_context(loops.noting_requeue(trainer, on_requeue))
        if self.accelerator.backend.always_compiles:
            run.cleanup.enter_context(loaders.measuring_on_host(self))
        super().setup(trainer)
        if self._topology.keeps_model:
            log = partial(self._log_whole, trainer.lightning_module.log)
            run.cleanup.enter_context(mock.patch.object(trainer.lightning_module, "log", log))
        if self._fit:
            run.cleanup.enter_context(loops.stopping_between_steps(trainer, self._end_batch))
        if run.session:
            from .replayed import ReplayedSteps

            self._steps = ReplayedSteps(run, trainer)
        else:
            self._steps = PlainSteps(run, trainer, self.accelerator.backend.compiled if self.compile else None)

    def configure_ddp(self) -> None:
        if reducer := self._reducer:
            reducer.adopt(self._stock.lightning_module)
        elif not self._topology.keeps_model:
            self._stock.configure_ddp()

    @contextmanager
    def block_backward_sync(self) -> Iterator[Any]:
        reducer = self._reducer
        with reducer.blocked(self._stock.lightning_module) if reducer else self._stock.block_backward_sync():
            yield

    @override
    def teardown(self) -> None:
        try:
            if self._topology.keeps_model:  # Lightning's own teardown would move it.
                cluster = self.cluster_environment  # type: ignore[attr-defined]
                for part in (cluster, self.precision_plugin, self.accelerator, self.checkpoint_io):
                    part.teardown()
                return
            if self._run and self.lightning_module is not None:
                with self._run.blaming("work for the move to the host"):
                    placement.to_host(self.lightning_module, self.optimizers, self._run.engine)
            super().teardown()
        except DeviceLost:
            self.checkpoint_io.teardown()  # A wrapper may still be writing.
            raise
        finally:
            self._stop()

    @override
    def model_to_device(self) -> None:
        assert self.model is not None
        self._topology.place(self.model, self._start().engine)

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers if self._topology.keeps_model else ():
            self._topology.adopt(optimizer, self._start().engine)

    @override
    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        # Weights are drawn on the host, so that a seed gives the same model as on the CPU.
        with super().tensor_init_context(empty_init), torch.device("cpu"):
            yield

    @override
    def process_dataloader(self, dataloader: object) -> object:
        if not isinstance(mesh := self._topology, Mesh) or self.lightning_module is None:
            return dataloader
        trainer, engine = self.lightning_module.trainer, self._start().engine
        options = (loaders.splits_loaders(trainer), not hooks.before_transfer(trainer), trainer.training)
        return loaders.noting_indices(dataloader, lambda loader: mesh.loader(loader, engine, *options))

    @override
    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        stock = partial(super().batch_to_device, batch, device, dataloader_idx)
        return self._steps.upload(batch, dataloader_idx, stock) if self._steps and device is None else stock()

    @override
    def on_train_start(self) -> None:
        if self._fit and self._run:
            self._fit.start_training(self._run.engine, self._run.cleanup)

    @override
    def on_predict_start(self) -> None:
        self._topology.check_batches(self._stock.lightning_module.trainer.num_predict_batches)

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._steps:
            self._steps.training.start_batch()

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("training_step", args, kwargs)

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("validation_step", args, kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("test_step", args, kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("predict_step", args, kwargs)

    @override
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        stock = partial(super().backward, closure_loss, optimizer, *args, **kwargs)
        return self._steps.training.backward(closure_loss, stock) if self._steps else stock()

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        stock = partial(super().optimizer_step, model=model)
        if self._steps is None:
            return stock(optimizer, closure, **kwargs)
        return self._steps.training.optimizer_step(optimizer, closure, stock, kwargs)

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return self._topology.reduce(self._stock.reduce, tensor, group, reduce_op)

    @override
    def on_train_end(self) -> None:
        if self._steps:
            self._steps.end_training()

    @override
    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        profiler = getattr(self._attached_trainer, "profiler", None)
        if isinstance(profiler, XLAProfiler):  # Lightning tears it down only after a run that succeeds.
            profiler.finish()
        if isinstance(exception, SIGTERMException) and self._fit:
            self._fit.save_for_resuming()

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        if self._run:
            self._run.engine.flush()  # Work that is waiting may draw random numbers.
            self._run.has_saved = True
        if "optimizer_states" in checkpoint and self.lightning_module is not None:
            engine = self._run.engine if self._run else self.accelerator.backend.held_engine()
            entries = self._topology.gather(fit.capture(self.lightning_module.trainer, engine))
            checkpoint = {**checkpoint, random_state.KEY: random_state.combine(entries)}
        self._write(checkpoint, filepath, storage_options)

    @override
    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        read = partial(self._read, checkpoint_path, weights_only)
        is_resume = checkpoint_path == self._resumed_path  # The user may read on one rank.
        return agreement.resume_alike(self._topology.gather, checkpoint_path, read) if is_resume else read()

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        run = self._start()
        pairs = zip(checkpoint["optimizer_states"], self.optimizers, strict=False)
        states = [self._topology.loadable(saved, optimizer, run.engine) for saved, optimizer in pairs]
        with optimizer_state.checking(self.optimizers, self._resumed_path):
            super().load_optimizer_state_dict({**checkpoint, "optimizer_states": states})
        if self._fit and not run.has_saved:  # The Tuner saves and reloads within one run, which is no resume.
            place = self._fit.trainer.global_rank, self._fit.trainer.world_size
            self._fit.resumed_state = random_state.read(checkpoint, *place, self._resumed_path, needs_position=True)

    def _profiler_for(self, flag: Any, trainer: Trainer) -> Any:
        """Lightning's own profiler for XLA needs torch_xla, cuts the graph at each step, and writes no file."""
        name, backend = flag.lower() if isinstance(flag, str) else None, self.accelerator.backend
        if backend.always_compiles:
            return XLAProfiler() if name == "xla" else flag
        profiler = pytorch.profilers.PyTorchProfiler() if name == "pytorch" else flag
        if isinstance(profiler, pytorch.profilers.PyTorchProfiler):
            folder = str(profiler.dirpath or trainer.default_root_dir)
            profilers.extend(profiler, backend.profiler_options(folder, trainer.global_rank))
        return profiler

    def _log_whole(self, log: Callable[..., None], name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        log(name, self._topology.whole(value), *args, **kwargs)

    @property
    def _attached_trainer(self) -> Trainer | None:
        with suppress(RuntimeError):  # The module has no Trainer yet.
            return None if self.lightning_module is None else self.lightning_module.trainer
        return None

    @property
    def _resumed_path(self) -> str | Path | None:
        return trainer.ckpt_path if (trainer := self._attached_trainer) else None

    def _step(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stock = partial(
            self._topology.step, self._stock.lightning_module, partial(getattr(super(), name), *args, **kwargs)
        )
        return self._steps.step(name, args, kwargs, stock) if self._steps else stock()

    def _end_batch(self, next_is_batch: Callable[[], bool]) -> None:
        assert self._fit and self._steps
        trainer = self._fit.trainer
        self._steps.training.end_batch(next_is_batch)
        if trainer.world_size > 1:
            if self._topology.hosts:  # One that went on alone would wait in a program for ever.
                trainer.should_stop = self.reduce_boolean_decision(trainer.should_stop, all=False)
            self._fit.agree_on_signals()
