"""Keep torchmetrics' own metrics on the host while steps feed them.

They check their inputs with operations of data-dependent shape, each of which would stop the device or compile anew.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.nn import Module
from torchmetrics import Metric, MetricCollection

from sparkgap.core.trees import map_tensors, tensors_in
from sparkgap.engines.base import ReplayEngine
from sparkgap.replay.capture.calls import Call
from sparkgap.replay.capture.metric_functions import MAX_ELEMENTS, is_metric_function

_CATCH_UP = "_sparkgap_catch_up"


def is_metric(value: Any) -> bool:
    return isinstance(value, Metric | MetricCollection)


class HostMetrics:
    """A metric that has moved to the host still takes and gives device tensors when a hook or traced step uses it."""

    def __init__(self, engine: ReplayEngine, may_move: bool = True) -> None:
        self._engine, self._may_move = engine, may_move
        self._verdicts: dict[int, tuple[Module, bool]] = {}
        self._originals: list[tuple[Metric, dict[str, Any]]] = []
        self._found: dict[int, list[Metric]] = {}
        self._depth = 0
        self._waiting: list[Module] = []

    def takes(self, call: Call) -> bool:
        owner = call.owner
        if not is_metric(owner):
            return is_metric_function(owner)
        if id(owner) not in self._verdicts:
            size = sum(tensor.numel() for tensor in tensors_in((call.args, call.kwargs)))
            self._verdicts[id(owner)] = owner, self._may_move and size <= MAX_ELEMENTS and _is_plain(owner)
            if self._verdicts[id(owner)][1]:
                self._move(owner)
        return self._verdicts[id(owner)][1]

    @contextmanager
    def noticing(self, root: Any) -> Iterator[None]:
        """For a step whose calls are not put off: each metric within `root` is judged as it is first fed."""
        if id(root) not in self._found:
            self._found[id(root)] = list({id(each): each for each in _outermost_metrics(root)}.values())
        with ExitStack() as stack:
            for metric in self._found[id(root)]:
                if id(metric) not in self._verdicts and all(metric is not known for known, _ in self._originals):
                    self._await_call(metric, stack.enter_context(ExitStack()))
            yield

    def _await_call(self, metric: Metric, patches: ExitStack) -> None:
        def first_call(name: str) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                patches.close()
                self.takes(Call(metric, name, args, kwargs, None))
                return getattr(metric, name)(*args, **kwargs)

            return call

        for name in ("forward", "update"):
            patches.callback(_restore, vars(metric), name, vars(metric).get(name))
            vars(metric)[name] = first_call(name)

    def make(self, call: Call) -> Any:
        with self._nested():
            return call.make()

    def postpone(self, owners: Iterable[Any], catch_up: Callable[[], None]) -> None:
        """Calls on these metrics are yet to be made. Until `resume`, any use of one first calls `catch_up`."""
        metrics = {id(each): each for owner in owners for each in owner.modules()}
        for metric in metrics.values():
            vars(metric)[_CATCH_UP] = catch_up
            object.__setattr__(metric, "__class__", _waiting(type(metric)))  # type: ignore[arg-type]
        self._waiting = list(metrics.values())

    def catch_up(self) -> None:
        """Make the calls that are waiting. Dynamo must not meet such a metric, as its guards look at the class."""
        if self._waiting:
            _wake(self._waiting[0])()

    def resume(self) -> None:
        while self._waiting:
            _wake(self._waiting.pop())

    def release(self) -> None:
        self.resume()
        for metric, methods in self._originals:
            vars(metric).update(methods)
        self._originals.clear()
        self._verdicts.clear()
        self._found.clear()

    def _move(self, owner: Module) -> None:
        owner.cpu()
        for metric in owner.modules():
            if isinstance(metric, Metric) and not any(metric is known for known, _ in self._originals):
                self._originals.append((metric, {"update": metric.update, "compute": metric.compute}))
                vars(metric).update(update=self._fetching(metric, metric.update), compute=self._lifting(metric.compute))

    def _fetching(self, metric: Metric, update: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(update)
        def fetch_and_update(*args: Any, **kwargs: Any) -> None:
            if not self._depth:
                args, kwargs = map_tensors((args, kwargs), lambda tensor: tensor.to(metric.device))
            with self._nested():
                update(*args, **kwargs)

        return fetch_and_update

    def _lifting(self, compute: Callable[[], Any]) -> Callable[[], Any]:
        @functools.wraps(compute)
        def compute_and_lift() -> Any:
            with self._nested():
                value = compute()
            return value if self._depth else map_tensors(value, lambda t: t.to(self._engine.device))

        return compute_and_lift

    @contextmanager
    def _nested(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1


@functools.cache
def _waiting(kind: type) -> type:
    """Only a class sees each read of an object's state."""

    def after_catching_up(access: Callable[..., Any]) -> Callable[..., Any]:
        def method(metric: Module, *args: Any) -> Any:
            _wake(metric)()
            return access(metric, *args)

        return method

    methods = {"__getattribute__": after_catching_up(getattr), "__setattr__": after_catching_up(setattr)}
    return type(kind)(kind.__name__, (kind,), {"__module__": kind.__module__, **methods})


def _wake(metric: Module) -> Callable[[], None]:
    """Give a metric its own class back, and return what it was waiting for."""
    attributes = object.__getattribute__(metric, "__dict__")
    if _CATCH_UP in attributes:
        object.__setattr__(metric, "__class__", type(metric).__base__)
    return attributes.pop(_CATCH_UP, lambda: None)


def _outermost_metrics(root: Any) -> Iterator[Metric]:
    """One metric may hold others, and then all move together."""
    if isinstance(root, Metric):
        yield root
    elif isinstance(root, Module):
        for child in root.children():
            yield from _outermost_metrics(child)


def _restore(attributes: dict[str, Any], name: str, value: Any) -> None:
    del attributes[name]
    if value is not None:
        attributes[name] = value


def _is_plain(owner: Module) -> bool:
    """A metric that holds a network, or that a user wrote, may need the device."""
    is_stock = all(type(module).__module__.startswith("torchmetrics.") for module in owner.modules())
    return is_stock and next(owner.parameters(), None) is None
