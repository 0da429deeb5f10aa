"""One step, for Trainer and Fabric alike: capture, plan, launch and finish. Or else run it in pieces."""

import inspect
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from sparkgap.core import locations
from sparkgap.core.trees import leaves, tensors_in
from sparkgap.engines import traces
from sparkgap.replay.capture import shapes
from sparkgap.replay.capture.calls import Call, is_on_result, make_all, resolve
from sparkgap.replay.capture.policy import Policy
from sparkgap.replay.capture.recorder import Recorder, Recording
from sparkgap.replay.churn import Churn
from sparkgap.replay.metrics import is_metric
from sparkgap.replay.pieces.runner import Pieces
from sparkgap.replay.programs import Objective, Outcome, Programs
from sparkgap.replay.session import Session
from sparkgap.replay.update.clipping import Clipping
from sparkgap.replay.updater import drop_gradients, parameters_of
from sparkgap.report.record import Fallback, Unreplayable
from sparkgap.report.watch import Path


class Intent(NamedTuple):
    """What the loop around a step is about to do with it."""

    objective: Objective | None = None
    """What it will differentiate."""
    optimizer: Optimizer | None = None
    """The optimizer that will step next, on the gradients of the program, with nothing but `clipping` in between."""
    clipping: Clipping | None = None
    adds: bool = False
    """Whether the program is to add to what is in `.grad` now. Otherwise the loop does, unless it updates."""


class Step:
    """Runs the method `name` of `owner`. A subclass tells the loop's intent, and hands the outcome back to it."""

    _may_train = True
    _path: Path = "traced"
    """How the latest step has run that was not replayed whole."""

    def __init__(
        self,
        session: Session,
        owner: Any,
        name: str,
        policy: Policy,
        context: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self._session = session
        self._engine, self._watch, self._report = session.engine, session.watch, session.watch.report
        self._context = context
        self._owner, self._attribute = owner, name
        self._function = getattr(owner, name)
        self._name = getattr(self._function, "__name__", name)
        self._parameters = list(inspect.signature(self._function).parameters)
        self._recorder = Recorder(owner, name, self._parameters, policy, session.engine, session.watch)
        self._programs = Programs(session.engine, context, session.watch, self._name, self._is_awaited)
        self._shapes = shapes.Shapes()
        self._churn = Churn(self._report)
        self._batches = 0
        self._has_named_shape = False
        self._warned: set[Fallback] = set()
        self._expected_compiles = 0

    def release(self) -> None:
        """Free device memory now, rather than when the garbage collector finds this object."""
        self._recorder.release()
        self._programs.release()

    def run(self, args: Sequence[Any], kwargs: dict[str, Any], plain_step: Callable[[], Any]) -> Any:
        """Ctrl-C waits from here on, until the caller releases `session.interrupt`.

        Also in a step that is not replayed whole: within Dynamo or torch's C++, it can get lost or end the process.
        """
        self._session.interrupt.hold()
        self._engine.take_thread()
        self._session.metrics.catch_up()
        batch = tensors_in((args, kwargs))
        key = shapes.signature(batch)
        self._watch.settle_between_steps()
        self._notice_shapes(key, args, kwargs)
        if self._session.pieces:
            self._session.pieces.start_step()
        if not self._session.mode:
            return self._traced(plain_step)
        if pieces := self._pieces():
            plain_step = partial(self._in_pieces, pieces, args, kwargs)
        try:
            self._check_configuration()
            with self._context():
                recording = self._recorder.record(args, kwargs, batch, key)
        except Unreplayable as error:
            cause, step = error.fresh(), plain_step
        else:
            try:
                outcome = self._launch(recording, self._intent(recording))
            except Unreplayable as error:
                cause, step = error.fresh(), partial(self._trace_recording, recording)
                if self._session.mode == "require":
                    self._programs.abandon(recording)
            except BaseException:
                self._programs.abandon(recording)
                raise
            else:
                return self._finish(recording, outcome)
        return self._fall_back(cause, step)

    def _check_configuration(self) -> None:
        """Raise Unreplayable for a cause that lies outside the step."""

    def _pieces(self) -> Pieces | None:
        """None if the step is to be traced where it cannot be replayed whole."""
        return None if torch.is_anomaly_enabled() else self._session.pieces

    def _in_pieces(self, pieces: Pieces, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self._context(), self._session.metrics.noticing(self._owner):
            return pieces.call(getattr(self._owner, self._attribute), *args, **kwargs)

    def _intent(self, recording: Recording) -> Intent:
        """Raises Unreplayable."""
        return Intent()

    def _is_awaited(self, recording: Recording) -> bool:
        """Whether the host is likely to read the step's results before it launches the next."""
        return any(is_on_result(c) or self._runs_on_host(c) for c in recording.calls if not is_metric(c.owner))

    def _launch(self, recording: Recording, intent: Intent) -> Outcome:
        """Check that the recording can be replayed, and launch it with the update, if one can join its program."""
        objective, optimizer, clipping, adds = intent
        learners, reducer = self._programs.learners(recording, objective), self._session.reducer
        if objective and reducer and reducer.is_due:
            if not adds:
                raise Unreplayable("clears or uses gradients in a way of its own before the backward pass")
            return reducer.launch(self._programs, recording, objective, learners, optimizer, clipping)
        summed = [tensor for tensor in learners if tensor.grad is not None] if adds else []
        if adds and optimizer and {id(p) for p in parameters_of(optimizer) if p.grad is not None} - {*map(id, summed)}:
            optimizer = None  # An earlier batch has used parameters that this program does not take.
        update = self._session.updater.to_fuse(optimizer, learners) if optimizer and learners else None
        if update and not adds:
            drop_gradients(update.optimizer)
        return self._programs.launch(recording, objective, update, clipping, summed)

    def _finish(self, recording: Recording, outcome: Outcome) -> Any:
        """Count a step whose program has been launched, and return its result."""
        self._watch.count("replayed", trains=outcome.loss is not None)
        return self._perform(recording)

    def _trace(self, step: Callable[[], Any]) -> Any:
        """Call `step`, which is not replayed whole, and count it."""
        output = step()
        self._end_traced()
        self._path = self._session.slower_path()
        self._watch.count(self._path, trains=self._may_train and torch.is_grad_enabled())
        return output

    def _runs_on_host(self, call: Call) -> bool:
        return self._session.metrics.takes(call)

    def _make(self, call: Call, on_host: bool) -> Any:
        return self._session.metrics.make(call) if on_host else call.make()

    def _perform(self, recording: Recording, copies: dict[int, Tensor] | None = None) -> Any:
        """Make the calls that the step put off, and return its result. `copies` are on the host already, by `id`."""
        calls, recording.calls = recording.calls, []
        make_all(calls, self._engine, self._runs_on_host, self._make, copies or {})
        if any(call.result is not None for call in calls):
            recording.result = resolve(recording.result, self._engine)
        return recording.result

    def _for_later(
        self, calls: list[Call], beside: Tensor | None = None, catch_up: Callable[[], None] | None = None
    ) -> Callable[[], None]:
        """Return a function that makes calls on the host. A use of a metric in them first calls that, or `catch_up`."""
        given = leaves([beside, *((call.owner, call.args, call.kwargs) for call in calls)], is_metric)
        remote = [each for each in given if isinstance(each, Tensor) and not each.is_cpu]
        fetch, metrics = self._engine.download_later(remote), self._session.metrics

        def perform() -> None:
            metrics.resume()
            self._perform(Recording(calls=calls), dict(zip(map(id, remote), fetch(), strict=True)))

        metrics.postpone(filter(is_metric, given), catch_up or perform)
        return perform

    def _trace_recording(self, recording: Recording) -> Any:
        pieces = self._pieces()
        self._programs.trace(recording, pieces.of_graph if pieces else None)
        return self._perform(recording)

    def _fall_back(self, cause: Unreplayable, step: Callable[[], Any]) -> Any:
        fallback = self._located(cause)
        if self._session.mode == "require":
            remedy = f"{cause.remedy} Or pass" if cause.remedy else "Pass"
            raise RuntimeError(
                f"replay='require', but {self._name} cannot be replayed: {fallback.location} {cause.reason}. "
                f"{remedy} replay=True to run such steps in pieces."
            )
        started, compiling = time.perf_counter(), self._report.compile_seconds
        output = self._traced(step)
        if self._path == "pieced":
            if not any(known.location == fallback.location for known in self._report.fallbacks):
                is_users = not locations.is_installed(fallback.location)
                self._report.fallbacks.append(fallback if is_users else replace(fallback, remedy=""))
            return output
        self._watch.slow_seconds += time.perf_counter() - started - (self._report.compile_seconds - compiling)
        # Reported last, so that a step with an error of its own is not also called slow.
        if fallback not in self._warned:
            self._warned.add(fallback)
            self._watch.note_break(fallback)
            if not cause.is_explained:
                message = (
                    f"{fallback.location} {cause.reason}, so {self._name} is traced, not replayed, which is slower."
                )
                warnings.warn(f"{message} {cause.remedy}".rstrip(), stacklevel=1)
        return output

    def _traced(self, step: Callable[[], Any]) -> Any:
        self._engine.flush()
        self._watch.settle_between_steps()
        return self._trace(step)

    def _end_traced(self) -> None:
        """End a traced graph. There is no telling whether it will compile, but the first ones of a shape do."""
        expects_compile, self._expected_compiles = self._expected_compiles > 0, max(0, self._expected_compiles - 1)
        with self._watch.show_compiling() if expects_compile else nullcontext(), traces.program("traced work"):
            self._engine.flush()
        self._watch.settle(self._watch.cause if expects_compile else f"{self._name} traced a graph that is new")

    def _notice_shapes(self, key: shapes.Signature, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        is_new = key not in self._shapes.known
        has_compiled = self._churn.next_batch(is_new)
        self._batches += 1
        if not is_new and not has_compiled:
            return
        names = [*self._parameters[: len(args)], *(f"args[{i}]" for i in range(len(self._parameters), len(args)))]
        arguments = {**dict(zip(names, args, strict=True)), **kwargs}
        if is_new:
            described = self._shapes.add(key, arguments)
            is_first = len(self._shapes.known) == 1
            self._watch.cause = f"the first {self._name}" if is_first else f"a new shape in {self._name}: {described}"
            self._expected_compiles = 2 if is_first else 1
        if self._has_named_shape:
            return
        suspect = self._session.pieces.why_it_compiled() if self._session.pieces else None
        if culprit := self._shapes.culprit(self._batches) or self._churn.culprit(arguments, suspect):
            self._has_named_shape = True
            culprit.reason += f". {self._churn.cost()}"
            self._report.notes.append(self._located(culprit))
            warnings.warn(str(self._report.notes[-1]), stacklevel=1)

    def _note_update(self, cause: Unreplayable) -> None:
        """Say once why the optimizer's update is not replayed."""
        note = Fallback(cause.reason, cause.location or self._origin_of_optimizer())
        if self._session.mode and note not in self._report.notes:
            self._report.notes.append(note)
            self._watch.say(f"{note.location} {note.reason}, so the optimizer's update is traced at every step.")

    def _origin_of_optimizer(self) -> str:
        return locations.definition(self._function)

    def _located(self, cause: Unreplayable) -> Fallback:
        return Fallback(cause.reason, cause.location or locations.definition(self._function), cause.remedy)
