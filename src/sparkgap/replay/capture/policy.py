"""Which of a step's calls are put off, rather than traced, and what the step must then leave alone."""

import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any

from torchmetrics import Metric, MetricCollection

from sparkgap.replay.capture import effects
from sparkgap.replay.capture.metric_functions import MetricFunctions
from sparkgap.report.record import Unreplayable

StandIn = Callable[..., Any]
"""Takes the name of a method, its owner, and the arguments of the call."""

_LOGGING = ("debug", "info", "warning", "error", "critical", "log", "info_once", "warning_once", "warning_advice")
_METRIC_CACHES = ("_forward_cache", "_computed", "_update_count", "update_count", "update_called", "metric_state")


class Policy:
    """Dynamo asks at each attribute and call that it traces. Either method may raise Unreplayable."""

    @cached_property
    def metric_functions(self) -> MetricFunctions:
        return MetricFunctions()

    def attribute(self, owner: Any, name: str) -> StandIn | None:
        """`owner` is the class `torch.Tensor` for any tensor."""
        if isinstance(owner, logging.Logger):
            return effects.tell_later if name in _LOGGING else None
        if isinstance(owner, Metric | MetricCollection):
            if name in ("forward", "compute"):
                return effects.call_later
            if name in ("update", "reset"):
                return effects.tell_later
            if isinstance(owner, Metric) and (name in _METRIC_CACHES or name in owner.metric_state):
                raise Unreplayable(
                    f"reads the state {name!r} of a {type(owner).__name__}",
                    remedy="Log the metric, or read it in a hook such as on_train_batch_end.",
                )
        return None

    def call(self, callee: Any) -> StandIn | None:
        """The stand-in is given the name `__call__`."""
        if callee is print:
            return effects.print_later
        return effects.call_later if isinstance(callee, Metric | MetricCollection) else None

    def check(self, was_read: Callable[[Any], bool], assigned: set[str]) -> None:
        """A last look at a traced step: which lists and dictionaries it touched, and which attributes it set."""
        if "stdout" in assigned:
            raise Unreplayable("redirects what is printed")
