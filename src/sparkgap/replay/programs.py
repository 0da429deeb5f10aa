"""Launch the device work of recorded steps, and of the optimizer, as cached programs."""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, count
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, fx
from torch.autograd.graph import increment_version

from sparkgap.core import locations, torch_private
from sparkgap.core.memo import are_same
from sparkgap.engines import traces
from sparkgap.engines.base import HostRoundTrip, Rehearsal, ReplayEngine, TensorFunction, Uncompilable
from sparkgap.engines.packs import Pack
from sparkgap.replay.capture.graph import StepGraph, needs_host
from sparkgap.replay.capture.recorder import Recording
from sparkgap.replay.update.clipping import Clipping, clip_and_update
from sparkgap.replay.update.gathering import Update
from sparkgap.replay.update.rules import Layout, apply_update
from sparkgap.report.record import Fallback, Unreplayable
from sparkgap.report.watch import Watch

MAX_PROGRAMS = 64
_is_leaf, _kind = attrgetter("is_leaf"), attrgetter("shape", "dtype")

Context = Callable[[], AbstractContextManager[Any]]


class Objective(NamedTuple):
    """Which of a recording's slots to differentiate, and what to divide it by first."""

    slot: int
    divisor: int = 1


@dataclass
class Outcome:
    loss: Tensor | None = None
    """The objective's value, without a graph."""
    grads: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Each tensor that got a gradient, with that gradient. `.grad` is not touched."""
    has_updated: bool = False
    norm: Tensor | None = None
    """That of the gradients before they were clipped, if the program has updated and was to return it."""
    rest: Callable[[], None] | None = None
    """The part of the step that waits for other ranks. It adds to this outcome."""

    def complete(self) -> None:
        """Call this where the backward pass would run, so that all ranks meet in one order whatever their paths."""
        rest, self.rest = self.rest, None
        if rest:
            rest()


class Ending(Protocol):
    """What a step's program does after the backward pass. Steps with equal endings share a program."""

    def __hash__(self) -> int: ...

    def __call__(self, step: "Traced", rest: Sequence[Tensor]) -> list[Tensor]:
        """Take gradients out of `step.grads`, and return further results. `rest` are the ending's own arguments."""


class Traced(NamedTuple):
    """A step within its program."""

    inputs: Sequence[Tensor]
    values: list[Tensor]
    """Those of the slots."""
    grads: dict[int, Tensor]
    """By position among the inputs."""


class _Fusion(NamedTuple):
    """The sum with earlier gradients, and the update, within the step's program."""

    summed: tuple[int, ...]
    updated: tuple[int, ...] = ()
    layout: Layout = ()
    clipping: Clipping | None = None

    def __call__(self, step: Traced, rest: Sequence[Tensor]) -> list[Tensor]:
        updated = set(self.updated)
        for position, total in zip(self.summed, rest, strict=False):
            if position in updated:
                step.grads[position] = total + step.grads[position]
            else:
                total.add_(step.grads.pop(position))
        if not updated:
            return []
        # Results are taken first, as the update would otherwise show through any that is a view of a weight.
        step.values[:] = [value.clone() for value in step.values]
        parameters, own = [step.inputs[i] for i in self.updated], list(map(step.grads.pop, self.updated))
        return clip_and_update(self.clipping, self.layout, parameters, own, rest[len(self.summed) :])


class Programs:
    """Compiles and runs programs. A method that raises Unreplayable has changed no tensor."""

    def __init__(
        self,
        engine: ReplayEngine,
        forward_context: Context,
        watch: Watch,
        name: str = "",
        is_awaited: Callable[[Recording], bool] = lambda _: False,
    ) -> None:
        """`name` is that of the step. `is_awaited` is asked once for each of its programs that has a backward pass."""
        self._name, self._watch, self._is_awaited = name, watch, is_awaited
        self._engine = engine
        self._forward_context = forward_context
        self._programs: dict[Hashable, TensorFunction | Unreplayable] = {}
        self._rehearsals: dict[Hashable, Rehearsal | Unreplayable] = {}
        self._grad_packs: dict[Hashable, dict[int, Pack]] = {}
        self._updated: dict[StepGraph | None, tuple[int, ...]] = {}
        """Where the parameters of the latest update were among a graph's inputs."""
        self._pieces: dict[StepGraph, Callable[..., Sequence[Tensor]]] = {}

    def release(self) -> None:
        self._programs.clear()
        self._grad_packs.clear()
        self._updated.clear()
        self._pieces.clear()

    def learners(self, recording: Recording, objective: Objective | None) -> list[Tensor]:
        """Check that the recording can be replayed, and return the inputs that will get a gradient."""
        if recording.graph is None:
            return []
        rehearsal = self._rehearse(recording.graph, recording.inputs, objective)
        if rehearsal.mutated:
            storages = list(map(torch_private.storage_id, recording.inputs))
            if len(set(storages)) < len(storages):
                users = Counter(storages)
                if any(users[storages[position]] > 1 for position in rehearsal.mutated):
                    raise Unreplayable("changes a tensor in place and also uses a view of it from outside the step")
        has_grad = rehearsal.returned[len(recording.slots) + 1 :]
        learners = list(compress(recording.inputs, has_grad))
        if all(map(_is_leaf, learners)) and not torch_private.have_gradient_hooks(learners):
            return learners
        for tensor in learners:
            if not tensor.is_leaf:
                raise Unreplayable("sends gradients into a computation from outside the step", remedy="Move it inside.")
            if hook := torch_private.gradient_hook(tensor):
                if not inspect.isbuiltin(hook):
                    raise Unreplayable("is a hook on a tensor's gradient", locations.definition(hook))
                raise Unreplayable(f"trains a tensor with {hook.__name__} as a hook on its gradient")
        return learners

    def launch(
        self,
        recording: Recording,
        objective: Objective | None,
        update: Update | None = None,
        clipping: Clipping | None = None,
        summed: Sequence[Tensor] = (),
    ) -> Outcome:
        """Run a recording that `learners` has accepted: forward, backward and `update`, as one program.

        The program adds to the `.grad` of the learners in `summed`, which the outcome lists only if they are updated.
        """
        if not update and not summed:
            return self.launch_with(recording, objective, None, ())[0]
        fusion, rest = _Fusion(_positions(summed, recording.inputs)), [tensor.grad for tensor in summed]
        if not update:
            return self.launch_with(recording, objective, fusion, rest)[0]
        updated = self._updated.get(recording.graph, ())
        if not are_same(update.parameters, list(map(recording.inputs.__getitem__, updated))):
            updated = self._updated[recording.graph] = _positions(update.parameters, recording.inputs)
        fusion = _Fusion(fusion.summed, updated, update.layout, clipping)
        outcome, results = self.launch_with(recording, objective, fusion, [*rest, *update.tensors])
        self.conclude(outcome, update, clipping, results, (recording.graph, objective, fusion))
        for parameter in update.parameters if summed else ():
            parameter.grad = None
        return outcome

    def launch_with(
        self, recording: Recording, objective: Objective | None, ending: Ending | None, rest: Sequence[Any]
    ) -> tuple[Outcome, list[Any]]:
        """Returns the outcome, and the results of the ending."""
        graph, inputs, slots = recording.graph, recording.inputs, recording.slots
        if graph is None:
            return Outcome(), []
        function = partial(self._step, graph, objective, ending)
        key: Any = (graph, objective, type(ending), ending)
        early = 0
        if key not in self._programs:
            self._engine.pool(inputs, [inputs[position] for position in graph.statistics])
            early = len(slots) + 1 if objective and self._is_awaited(recording) else 0
        results: Any = self._run(key, function, [*inputs, *rest], graph.batch_inputs, early)
        self._engine.fill_all(slots, results[: len(slots)])
        for slot in compress(slots, graph.slot_requires_grad):
            _WithoutHistory.apply(slot, _ANCHOR)
        recording.is_filled = True
        if objective is None:
            return Outcome(), []
        loss, *grads = results[len(slots) :]
        outcome = Outcome(loss, [(t, grad) for t, grad in zip(inputs, grads, strict=False) if grad is not None])
        return outcome, grads[len(inputs) :]

    def conclude(
        self, outcome: Outcome, update: Update, clipping: Clipping | None, results: list[Any], key: Hashable
    ) -> None:
        """Take the results of `clip_and_update` in the program `key`."""
        norm = results.pop() if clipping and clipping.returns_norm else None
        grads = self._unpack(update, results, self._grad_packs.setdefault(key, {}))
        outcome.grads += zip(update.parameters, grads, strict=True)
        if norm is None or not (clipping and clipping.needs_finite) or self._engine.download([norm])[0].isfinite():
            update.commit()
            outcome.has_updated, outcome.norm = True, norm

    def _unpack(self, update: Update, part_grads: Sequence[Tensor | None], packs: dict[int, Pack]) -> list[Tensor]:
        """Return a gradient for each parameter, given one for each part. `packs` holds this program's, by part."""
        if not all(part.joins_grads for part in update.layout):
            return [grad for grad in part_grads if grad is not None]
        grads: list[Tensor] = []
        for index, (part, grad) in enumerate(zip(update.layout, part_grads, strict=True)):
            assert grad is not None
            if part.size == 1:
                grads.append(grad)
                continue
            pack = packs.get(index)
            # A gradient that someone has kept from an earlier step must keep its value.
            if pack and pack.is_reusable():
                self._engine.fill(pack.flat, grad)
            else:
                shapes = [parameter.shape for parameter in update.parameters[len(grads) : len(grads) + part.size]]
                pack = packs[index] = Pack(grad, shapes, self._engine)
            grads += pack.views
        return grads

    def trace(self, recording: Recording, cut: Callable[[fx.GraphModule], Any] | None = None) -> None:
        """Give a recording's slots their values and an autograd graph: by `cut`'s pieces, or else traced."""
        graph = recording.graph
        if graph is None:
            return
        cut = cut if graph.can_be_cut else None
        if cut and graph not in self._pieces:
            self._pieces[graph] = cut(graph.device_part())
        inputs = [tensor.to(self._engine.device) for tensor in recording.inputs]
        with self._forward_context():
            values = self._pieces[graph](*inputs) if cut else graph.run(inputs)
        for slot, value in zip(recording.slots, values, strict=True):
            slot.copy_(value)

    def abandon(self, recording: Recording) -> None:
        """After a failure, give data to slots that the step has stored: reading an empty one aborts the process."""
        if not recording.is_filled:
            with torch.no_grad():
                self.trace(recording)

    def accumulate(self, grads: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Add gradients to `.grad`, as a backward pass does."""
        totals, parts = [], []
        for tensor, grad in grads:
            if tensor.grad is None:
                tensor.grad = grad
            else:
                totals.append(tensor.grad)
                parts.append(grad)
        if totals:
            self.run(None, _add_halves, [*totals, *parts], "the sum of accumulated gradients")

    def update(self, update: Update, replay: bool) -> None:
        """Step the optimizer with the gradients in `.grad`."""
        if update.parameters:
            grads = [parameter.grad for parameter in update.parameters if parameter.grad is not None]
            function, inputs = partial(_update_alone, update.layout), [*update.parameters, *grads, *update.tensors]
            if replay:
                self.run(update.layout, function, inputs, "the optimizer's update")
                increment_version(update.parameters)  # A backward pass that still needs the old weights must fail.
            else:
                function(inputs)
        update.commit()

    def run(self, name: Hashable, function: TensorFunction, inputs: Sequence[Tensor], cause: str) -> list[Any]:
        """Call a function as a program if it can be one. `name` tells it from others of the same inputs."""
        try:
            return list(self._run((name, *map(_kind, inputs)), function, inputs, cause=cause))
        except Unreplayable as error:
            self._watch.note_break(Fallback(f"{error.reason}, and runs without replay", cause))
        with torch.no_grad():
            return list(function(inputs))

    def _run(
        self,
        key: Hashable,
        function: TensorFunction,
        inputs: Sequence[Tensor],
        keep: Collection[int] = (),
        early: int = 0,
        cause: str | None = None,
    ) -> Sequence[Tensor | None]:
        program = self._programs.get(key)
        if program is None:
            if len(self._programs) >= MAX_PROGRAMS:
                raise Unreplayable(f"needs more than {MAX_PROGRAMS} programs")
            self._engine.flush()
            try:
                with self._watch.compiling(cause):
                    program = self._engine.compile(function, inputs, keep, early)
            except Uncompilable as error:
                program = Unreplayable.by_compiler(error)
            self._programs[key] = program
        if isinstance(program, Unreplayable):
            raise program.fresh()
        with traces.program(cause or self._name):
            return program(inputs)

    def _rehearse(self, graph: StepGraph, inputs: Sequence[Tensor], objective: Objective | None) -> Rehearsal:
        key = (graph, objective and objective.slot)
        if key not in self._rehearsals:
            try:
                self._engine.flush()
                with self._watch.compiling("a rehearsal of the step"):
                    self._rehearsals[key] = self._rehearse_afresh(graph, inputs, objective)
            except Unreplayable as cause:
                self._rehearsals[key] = cause.fresh()
        rehearsal = self._rehearsals[key]
        if isinstance(rehearsal, Unreplayable):
            raise rehearsal.fresh()
        return rehearsal

    def _rehearse_afresh(self, graph: StepGraph, inputs: Sequence[Tensor], objective: Objective | None) -> Rehearsal:
        try:
            return self._engine.rehearse(partial(self._step, graph, objective, None), inputs)
        except Unreplayable:
            raise
        except HostRoundTrip as error:
            raise needs_host(error, None) from error
        except Exception as error:  # Tracing the step for real shows whether this is the user's own error.
            raise Unreplayable.by_compiler(error) from error

    def _step(
        self, graph: StepGraph, objective: Objective | None, ending: Ending | None, tensors: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """The function behind a step's program.

        It returns the slots' values, the loss, for each input a gradient that the ending has left or else None, and the
        results of the ending.
        """
        inputs, rest = tensors[: len(graph.requires_grad)], tensors[len(graph.requires_grad) :]
        trainable = [position for position, flag in enumerate(graph.requires_grad) if flag]
        weights = [inputs[position].requires_grad_() for position in trainable]
        with self._engine.gathering(weights):
            # The graph may leave grad mode switched.
            with torch.set_grad_enabled(torch.is_grad_enabled()), self._forward_context():
                values = graph.run(inputs)
            if objective is None:
                return [*values]
            loss = values[objective.slot] / objective.divisor
            found = torch.autograd.grad(loss, weights, allow_unused=True)
        reached = {position: grad for position, grad in zip(trainable, found, strict=True) if grad is not None}
        combined = self._engine.combined(list(reached.values()), [inputs[position] for position in reached])
        grads = dict(zip(reached, combined, strict=True))
        further = ending(Traced(inputs, values, grads), rest) if ending else []
        return [*values, loss, *(grads.get(position) for position in range(len(inputs))), *further]


def _positions(tensors: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(map(dict(zip(map(id, inputs), count())).__getitem__, map(id, tensors))) if tensors else ()


def _add_halves(tensors: Sequence[Tensor]) -> list[Tensor]:
    half = len(tensors) // 2
    for total, part in zip(tensors[:half], tensors[half:], strict=True):
        total.add_(part)
    return []


def _update_alone(layout: Layout, tensors: Sequence[Tensor]) -> list[Tensor]:
    size = sum(part.size for part in layout)
    apply_update(layout, tensors[:size], tensors[size : 2 * size], tensors[2 * size :])
    return []


_ANCHOR = torch.zeros((), requires_grad=True)


class _WithoutHistory(torch.autograd.Function):
    """Marks a replayed result, so that a later backward pass through it fails instead of finding no gradient."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, anchor: Tensor) -> Tensor:
        context.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> None:
        raise RuntimeError(
            "This backward pass reaches a tensor that a replayed step made, and replay keeps no autograd graph. "
            "Call .detach() on the tensor where the step stores or returns it, or pass replay=False to the strategy."
        )
