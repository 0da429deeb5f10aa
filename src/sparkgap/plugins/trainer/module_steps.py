"""What the steps of a LightningModule have in common: `self.log`, and evaluation."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from sparkgap.replay.capture import effects
from sparkgap.replay.capture.effects import Call
from sparkgap.replay.capture.policy import Policy, StandIn
from sparkgap.replay.capture.recorder import Recording
from sparkgap.replay.session import Session
from sparkgap.replay.step import Step
from sparkgap.report.record import Unreplayable

from ..namespace import LightningModule, Trainer
from ..private import logged

_LOGGING = ("log", "log_dict")


class _ModulePolicy(Policy):
    def __init__(self, module: LightningModule) -> None:
        self._module = module

    def attribute(self, owner: Any, name: str) -> StandIn | None:
        # The user's own `log` belongs to the step, so it must run in place.
        if owner is self._module and name in _LOGGING and _has_stock(owner, "log") and _has_stock(owner, name):
            return effects.tell_later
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

    def _check_configuration(self) -> None:
        if "dataloader_iter" in self._parameters:
            raise Unreplayable("takes dataloader_iter, and so fetches its own batches")
        if torch.is_anomaly_enabled():
            raise Unreplayable("runs under detect_anomaly=True, which inspects each operation")

    def _has_stock_log(self) -> bool:
        return _has_stock(self._module, "log")

    def _is_log(self, call: Call) -> bool:
        return call.owner is self._module and call.name in _LOGGING

    def _runs_on_host(self, call: Call) -> bool:
        return self._is_log(call) or super()._runs_on_host(call)

    def _perform(self, recording: Recording, copies: dict[int, Tensor] | None = None) -> Any:
        with logged.inside_hook(self._module, self._hook):
            return super()._perform(recording, copies)

    def _make(self, call: Call, on_host: bool) -> Any:
        if not self._is_log(call):
            return super()._make(call, on_host)
        if call.name == "log" and len(call.args) == 2:
            return self._log(call.args[0], call.args[1], call.kwargs)
        if call.name == "log_dict" and len(call.args) == 1 and type(call.args[0]) is dict:
            for name, value in call.args[0].items():
                self._log(name, value, call.kwargs)
            return None
        return call.make()

    def _log(self, name: str, value: Any, kwargs: dict[str, Any]) -> None:
        if isinstance(value, Number):  # Lightning would put it on the module's device.
            value = torch.tensor(
                value, dtype=torch.promote_types(torch.get_default_dtype(), torch.float32), device="cpu"
            )
        options = {**kwargs, "batch_size": None}
        is_repeat = (
            isinstance(value, Tensor) and value.is_cpu and value.dim() == 0 and self._accepted.get(name) == options
        )
        if not (is_repeat and logged.log_again(self._trainer, self._hook, name, value, kwargs.get("batch_size"))):
            type(self._module).log(self._module, name, value, **kwargs)
            self._accepted[name] = options

    def _end_traced(self) -> None:
        super()._end_traced()
        logged.fetch_step_values(self._trainer, self._engine.download)


def _has_stock(module: LightningModule, name: str) -> bool:
    return getattr(getattr(module, name), "__func__", None) is getattr(LightningModule, name)
