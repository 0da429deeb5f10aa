"""What the steps of a LightningModule have in common: `self.log`, and evaluation."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import filterfalse
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection
from typing_extensions import Self

from sparkgap.core.trees import leaves
from sparkgap.replay.capture import effects
from sparkgap.replay.capture.calls import Call, is_on_result, keeps_or_shows
from sparkgap.replay.capture.policy import Policy, StandIn
from sparkgap.replay.capture.recorder import Recording
from sparkgap.replay.programs import Outcome
from sparkgap.replay.session import Session
from sparkgap.replay.step import Step
from sparkgap.report.record import Unreplayable

from ..namespace import LightningModule, Trainer
from ..private import logged
from .late_log import LateLog

_LOGGING = ("log", "log_dict")
_LOGGED = (Tensor, float, int, *effects.RESULTS, Metric, MetricCollection)


class _ModulePolicy(Policy):
    def __init__(self, module: LightningModule) -> None:
        self._module = module

    def attribute(self, owner: Any, name: str) -> StandIn | None:
        # The user's own `log` belongs to the step, so it must run in place.
        if owner is self._module and name in _LOGGING and _has_stock(owner, "log") and _has_stock(owner, name):
            return effects.log_later
        if owner is self._module and name == "print" and _has_stock(owner, name):
            return effects.print_later
        if isinstance(owner, Trainer) and name in ("callback_metrics", "logged_metrics", "progress_bar_metrics"):
            raise Unreplayable(
                "reads values that self.log has stored", remedy="Read them in a hook such as on_train_batch_start."
            )
        return super().attribute(owner, name)


class ModuleStep(Step):
    """`self.log` gets host values, all of a step's in one transfer. As it stands, it runs a step of evaluation."""

    _may_train = False

    def __init__(
        self, session: Session, trainer: Trainer, name: str, context: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self._trainer, self._module, self._hook = trainer, trainer.lightning_module, name
        super().__init__(session, self._module, name, _ModulePolicy(self._module), context)
        self._accepted: dict[str, dict[str, Any]] = {}
        self._late_log = LateLog(trainer, name)

    @contextmanager
    def attached(self) -> Iterator[Self]:
        try:
            with self._late_log.installed():
                yield self
        finally:
            self.release()

    def _finish(self, recording: Recording, outcome: Outcome) -> Any:
        self._watch.count("replayed", trains=False)
        self._perform_or_postpone(recording, None)
        return recording.result

    def _trace(self, step: Callable[[], Any]) -> Any:
        self._late_log.flush()
        return super()._trace(step)

    def _perform_or_postpone(self, recording: Recording, loss: Tensor | None) -> None:
        """Waiting for values now would leave the host idle while the device works."""
        self._late_log.flush()  # The step before is logged while the device works on this one.
        at_once, later = self._by_urgency(recording)
        if not later:
            self._perform(recording)
            return
        if at_once:
            self._perform(Recording(calls=at_once))
        self._late_log.postpone(self._for_later(later, loss, self._late_log.flush))

    def _by_urgency(self, recording: Recording) -> tuple[list[Call], list[Call]]:
        """The calls that are made at once, and those that can wait."""
        at_once = list(filter(keeps_or_shows, recording.calls))
        others = list(filterfalse(keeps_or_shows, recording.calls)) if at_once else recording.calls
        has_results = any(call.result is not None for call in others)
        kept = leaves((recording.result, [(c.args, c.kwargs) for c in at_once])) if has_results else ()
        if not all(map(self._can_wait, others)) or any(type(each) in effects.RESULTS for each in kept):
            return recording.calls, []
        return at_once, others

    def _can_wait(self, call: Call) -> bool:
        if not self._is_log(call):
            return is_on_result(call) or self._session.metrics.takes(call)
        options = [each for _, each in call.args[0].notes] if call.name == effects.COLUMN else [call.kwargs]
        if not self._may_train or self._session.reducer:
            is_read_at_once = not self._may_train and any(each.get("on_step") for each in options)
            if is_read_at_once or len(call.args) > 2 or any(map(self._meets_other_ranks, options)):
                return False
        if call.name == effects.COLUMN:
            return True
        values: Any = call.args[:1] if call.name == "log_dict" else call.args[1:2]
        values = values[0].values() if values and type(values[0]) is dict else values
        return bool(values) and all(isinstance(each, _LOGGED) for each in values)

    def _meets_other_ranks(self, options: dict[str, Any]) -> bool:
        """Ranks read their logged values at different times, and have to make their collectives in one order."""
        return bool(self._session.reducer and options.get("sync_dist"))

    def _check_configuration(self) -> None:
        if "dataloader_iter" in self._parameters:
            raise Unreplayable("takes dataloader_iter, and so fetches its own batches")
        if torch.is_anomaly_enabled():
            raise Unreplayable("runs under detect_anomaly=True, which inspects each operation")

    def _has_stock_log(self) -> bool:
        return _has_stock(self._module, "log")

    def _is_log(self, call: Call) -> bool:
        return call.owner is self._module and call.name in (*_LOGGING, effects.COLUMN)

    def _runs_on_host(self, call: Call) -> bool:
        return self._is_log(call) or super()._runs_on_host(call)

    def _perform(self, recording: Recording, copies: dict[int, Tensor] | None = None) -> Any:
        with logged.inside_hook(self._module, self._hook):
            return super()._perform(recording, copies)

    def _make(self, call: Call, on_host: bool) -> Any:
        if not self._is_log(call):
            return super()._make(call, on_host)
        if call.name == effects.COLUMN:
            return self._log(call.args[0].notes, torch.unbind_copy(*call.args[1]))  # type: ignore[func-returns-value,arg-type]
        if call.name == "log" and len(call.args) == 2:
            return self._log([(call.args[0], call.kwargs)], [_for_log(call.args[1])])
        if call.name == "log_dict" and len(call.args) == 1 and type(call.args[0]) is dict:
            return self._log([(name, call.kwargs) for name in call.args[0]], map(_for_log, call.args[0].values()))
        return call.make()

    def _log(self, notes: Sequence[tuple[str, dict[str, Any]]], values: Iterable[Any]) -> None:
        """A note has the name and the options. Nobody else holds a value that is a tensor."""
        again = logged.log_again(self._trainer, self._hook)
        for (name, kwargs), value in zip(notes, values, strict=True):
            options = {**kwargs, "batch_size": None}
            is_scalar = type(value) is Tensor and value.is_cpu and not value.dim()
            if not (
                again
                and is_scalar
                and self._accepted.get(name) == options
                and again(name, value, kwargs.get("batch_size"))
            ):
                type(self._module).log(self._module, name, value, **kwargs)
                self._accepted[name] = options

    def _end_traced(self) -> None:
        super()._end_traced()
        logged.fetch_step_values(self._trainer, self._engine.download)


def _for_log(value: Any) -> Any:
    if isinstance(value, Number):  # Lightning would put it on the module's device.
        return torch.tensor(value, dtype=torch.promote_types(torch.get_default_dtype(), torch.float32), device="cpu")
    return value.detach().clone() if isinstance(value, Tensor) and value.is_cpu else value


def _has_stock(module: LightningModule, name: str) -> bool:
    return getattr(getattr(module, name), "__func__", None) is getattr(LightningModule, name)
