"""Call a step so that its Python effects happen now and its device work is left to be launched."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx

from sparkgap.engines.base import ReplayEngine
from sparkgap.replay.capture import shapes
from sparkgap.replay.capture.calls import Call, take_calls
from sparkgap.replay.capture.dynamo import reasons
from sparkgap.replay.capture.dynamo.method import MISS, GuardedMethod
from sparkgap.replay.capture.graph import StepGraph
from sparkgap.replay.capture.policy import Policy
from sparkgap.report.record import Unreplayable
from sparkgap.report.watch import Watch

MAX_SHAPES = 16
"""Kinds of batch that get programs of their own."""
MAX_VARIANTS = 8
"""Variants of the step for one kind of batch."""
MAX_STREAK = 4
"""Variants in a row of which none has served twice. A value that changes at every step does better in pieces."""
MAX_FAILURES = 3
"""Failed attempts after which Dynamo is left alone. The cause of the first may be a branch that is rarely taken."""


@dataclass
class Recording:
    """A step whose Python has run. The tensors that it made are `slots`, and have no data yet."""

    result: Any = None
    graph: StepGraph | None = None
    inputs: list[Tensor] = field(default_factory=list)
    slots: list[Tensor] = field(default_factory=list)
    is_filled: bool = False
    calls: list[Call] = field(default_factory=list)
    """The calls that the step has put off."""

    def position_of(self, loss: Any) -> int:
        for position, slot in enumerate(self.slots):
            if slot is loss:
                return position
        raise Unreplayable("has a loss that the step did not compute on the device")


@dataclass
class _Variants:
    """What is known about the step for one kind of batch."""

    method: GuardedMethod
    compiled: int = 0
    streak: int = 0
    failures: int = 0
    misses: int = 0
    cause: Unreplayable | None = None


class Recorder:
    """Records calls of one method of one object, and bounds the compiling that this takes."""

    def __init__(
        self, owner: Any, name: str, parameters: Sequence[str], policy: Policy, engine: ReplayEngine, watch: Watch
    ) -> None:
        self._owner = owner
        self._name = name
        self._new_method = lambda: GuardedMethod(self._split, policy, parameters)
        self._engine = engine
        self._watch = watch
        self._by_shape: dict[shapes.Signature, _Variants] = {}
        self._recording = Recording()
        self._batch: Sequence[Tensor] = []

    def record(
        self, args: Sequence[Any], kwargs: dict[str, Any], batch: Sequence[Tensor], key: shapes.Signature
    ) -> Recording:
        """Run the method's Python on arguments whose tensors are `batch`. After Unreplayable, nothing has happened."""
        self._batch = batch
        recording = self._recording = Recording()
        try:
            variants = self._by_shape.get(key) or self._add_shape(key)
            recording.result = variants.method.run(self._owner, self._name, args, kwargs)
            if recording.result is MISS:
                recording.result = self._compile(variants, args, kwargs)
            else:
                variants.streak = 0
        finally:
            self._recording, self._batch, recording.calls = Recording(), [], take_calls()
        return recording

    def release(self) -> None:
        for variants in self._by_shape.values():
            variants.method.release()
        self._by_shape.clear()

    def _add_shape(self, key: shapes.Signature) -> _Variants:
        known = self._by_shape.values()
        if sum(v.failures for v in known) >= MAX_FAILURES and not any(v.compiled for v in known):
            raise next(v.cause for v in known if v.cause).fresh()
        if len(known) >= MAX_SHAPES:
            cause = Unreplayable(f"gets batches of more than {MAX_SHAPES} shapes", remedy=shapes.REMEDY)
            cause.is_explained = True
            raise cause
        self._by_shape[key] = _Variants(self._new_method())
        return self._by_shape[key]

    def _compile(self, variants: _Variants, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        variants.misses += 1
        if variants.compiled == MAX_VARIANTS or variants.streak == MAX_STREAK:
            raise reasons.restless(*variants.method.last_change())
        # The last attempt waits a few steps, for start-up branches to be over.
        waits = variants.failures == MAX_FAILURES - 1 and variants.misses < 10
        if variants.cause and (waits or variants.failures == MAX_FAILURES):
            raise variants.cause.fresh()
        try:
            with self._watch.compiling():
                result = variants.method.compile_and_run(self._owner, self._name, args, kwargs)
        except Unreplayable as cause:
            variants.failures += 1
            variants.cause = cause.fresh()
            raise
        if variants.compiled:
            name, location = variants.method.last_change()
            self._watch.cause = f"a change of {name}" + (f", read at {location}" if location else "")
        variants.compiled += 1
        variants.streak += 1
        return result

    def _split(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Callable[..., Any]:
        in_batch = {id(tensor) for tensor in self._batch}
        graph = StepGraph(module, {i for i, value in enumerate(arguments) if id(value) in in_batch}, self._engine)
        weak = weakref.proxy(self)  # Dynamo keeps `bind` among a module's globals.

        def bind(*values: Any) -> list[Any]:
            recording = weak._recording
            recording.graph = graph
            recording.inputs, recording.slots, outputs = graph.bind(*values)
            return outputs

        return bind
