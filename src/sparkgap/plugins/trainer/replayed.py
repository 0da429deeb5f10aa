"""The Trainer's steps on an engine that replays."""

import copy
from functools import partial
from typing import Any
from unittest import mock

from typing_extensions import override
from wrapt import ObjectProxy

from sparkgap.report.watch import Watch

from ..batches import upload_batch
from ..namespace import Trainer, rank_zero_info
from ..private import loaders
from ..run import Run
from . import hooks, progress
from .module_steps import ModuleStep
from .plain import PlainSteps, Stock
from .training import TrainingStep


class ReplayedSteps(PlainSteps):
    def __init__(self, run: Run, trainer: Trainer) -> None:
        super().__init__(run, trainer)
        assert run.session
        self._session, self._watch = run.session, run.session.watch
        self._watch.show_compiling = partial(progress.showing_compile, trainer)
        run.cleanup.enter_context(mock.patch.object(trainer, "profiler", _TimingFetches(trainer.profiler, self._watch)))  # type: ignore[attr-defined]
        self._evaluations: dict[str, ModuleStep] = {}
        if trainer.state.fn == "fit":
            self.training = run.cleanup.enter_context(TrainingStep(run.session, trainer).attached())

    @override
    def upload(self, batch: Any, dataloader_idx: int, stock: Stock) -> Any:
        trainer, engine, topology, uploaded = self._trainer, self._run.engine, self._run.topology, None
        if not hooks.batch_transfer(trainer):
            uploaded = upload_batch(batch, self.training.upload if trainer.training else engine.upload, topology)
        if trainer.training:
            self.training.after_upload()
        if uploaded is None:
            return topology.spread(stock(), engine)
        return loaders.after_batch_transfer(trainer.lightning_module, uploaded, dataloader_idx)

    @override
    def step(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], stock: Stock) -> Any:
        if name == "training_step":
            return self.training.run(args, kwargs, stock) if self._trainer.state.fn == "fit" else stock()
        if name not in self._evaluations:
            context = getattr(self._trainer.precision_plugin, f"{name.replace('validation', 'val')}_context")
            step = ModuleStep(self._session, self._trainer, name, context)
            self._evaluations[name] = self._run.cleanup.enter_context(step.attached())
        try:
            return self._evaluations[name].run(args, kwargs, stock)
        finally:
            self._session.interrupt.release()

    @override
    def end_training(self) -> None:
        if verdict := self._watch.verdict():
            rank_zero_info(f"sparkgap: {verdict}")


class _TimingFetches(ObjectProxy):
    """The Trainer's profiler, which each loop tells when it starts and stops waiting for a batch."""

    def __init__(self, profiler: Any, watch: Watch) -> None:
        super().__init__(profiler)
        self._self_watch = watch

    def start(self, action_name: str) -> None:
        if action_name.endswith("_next"):
            self._self_watch.start_fetch()
        self.__wrapped__.start(action_name)

    def stop(self, action_name: str) -> None:
        if action_name.endswith("_next"):
            self._self_watch.end_fetch()
        self.__wrapped__.stop(action_name)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)
