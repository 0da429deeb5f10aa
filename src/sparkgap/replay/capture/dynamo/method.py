"""Capture a method whole.

Dynamo turns a method into a graph of tensor operations, guards every Python value that the method read, and
generates code that repeats its Python side effects. A call whose guards hold may therefore reuse the graph.
"""

import itertools
import traceback
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._dynamo
from torch import fx
from torch._dynamo import convert_frame
from torch.nn.modules import module as _modules

from sparkgap.replay.capture import effects
from sparkgap.replay.capture.dynamo import (
    arrays,
    attributes,
    masking,
    reads,
    reasons,
    results,
    rewrites,
    savings,
    settings,
    texts,
    unforeseen,
)
from sparkgap.replay.capture.dynamo.interception import Interception
from sparkgap.replay.capture.dynamo.settings import user_line
from sparkgap.replay.capture.policy import Policy
from sparkgap.report.record import Unreplayable

MISS = object()
"""What a call returns, having done nothing, when no compiled variant's guards hold."""

Compiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

_serial = itertools.count()


def _entry(self: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return MISS
    # Dynamo does not guard the hooks for all modules unless it is made to read them.
    _ = [*_modules._global_forward_pre_hooks, *_modules._global_forward_hooks]
    _ = [*_modules._global_backward_pre_hooks, *_modules._global_backward_hooks]
    result = getattr(self, name)(*args, **kwargs)
    if name == "training_step" and isinstance(result.get("loss") if type(result) is dict else result, effects.Later):
        effects.refuse("a result that comes later")
    reads.put_off_stores()
    effects.stack_columns()
    return result


class GuardedMethod:
    """The compiled variants of one method."""

    def __init__(self, compiler: Compiler, policy: Policy, parameters: Sequence[str]) -> None:
        """`parameters` are the names of the method's arguments."""
        # Dynamo files variants under the code object, and what it learns about inputs under the code's name.
        name = f"replayed_step_{next(_serial)}"
        self._function = types.FunctionType(_entry.__code__.replace(co_name=name), globals(), name)
        self._compiler = compiler
        self._policy = policy
        self._parameters = parameters
        self._interception = Interception(policy)
        self._read_at: dict[str, str | None] = {}
        self._failed_guard = ""
        self.run: Callable[[Any, str, Sequence[Any], dict[str, Any]], Any] = torch._dynamo.run(self._function)
        """Call a variant whose guards hold, or return MISS. Never compiles."""
        weak = weakref.proxy(self)  # Dynamo keeps its callbacks for the life of the process.
        rewrites.keep_validation()
        with savings.without_debugger():
            self._compile = torch._dynamo.optimize(
                lambda graph, inputs: weak._backend(graph, inputs),
                nopython=True,
                guard_fail_fn=lambda failure: weak._on_guard_failure(failure),
                guard_export_fn=lambda guards: weak._on_guards(guards),
            )(self._function)

    def compile_and_run(self, owner: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Add a variant for the present state and call it. Raises Unreplayable before the method has any effect."""
        return self._policy.metric_functions.until_captured(lambda: self._attempt(owner, name, args, kwargs))

    def _attempt(self, owner: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            self._interception = Interception(self._policy)
            with (
                convert_frame.compile_lock,  # The patches below hold for all threads.
                settings.compiling(),
                attributes.assigning_data(),
                attributes.making_leaves(),
                masking.following_selections(),
                unforeseen.computing_on_host(),
                reads.putting_off(),
                results.hiding(),
                texts.putting_off(),
                self._interception.installed(),
            ):
                result = self._compile(owner, name, args, kwargs)
        except Exception as error:
            if not _is_from_compiling(error):
                raise
            raise _explain(error) from error
        if result is MISS:
            if settings.is_switched_off():
                remedy = "Unset TORCHDYNAMO_DISABLE, and leave the stance 'force_eager'."
                raise Unreplayable("runs with Dynamo switched off", remedy=remedy)
            raise Unreplayable("is skipped by Dynamo, as a function that keeps a generator or uses no tensor is")
        return result

    def last_change(self) -> tuple[str, str | None]:
        """Name the Python value that caused the latest recompile, and the line that reads it."""
        check = reasons.failed_check(self._failed_guard)
        name = max((name for name in self._read_at if name in check and name != "self"), key=len, default=None)
        described = name if name and not check.startswith(reasons.HOOKS_OF) else check
        for position, parameter in enumerate(self._parameters):
            described = described.replace(f"args[{position}]", parameter)
        return described, self._read_at.get(name or "")

    def release(self) -> None:
        torch._dynamo.reset_code(self._function.__code__)

    def _backend(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self._interception.check(graph)
        arrays.refuse_unlike_numpy(graph.graph)
        return self._compiler(graph, inputs)

    def _on_guard_failure(self, failure: Any) -> None:
        self._failed_guard = failure.reason

    def _on_guards(self, guards: Any) -> None:
        self._read_at.update(
            {reasons.as_written(g.name): user_line(g.user_stack) for g in guards if g.name and g.user_stack}
        )


def _is_from_compiling(error: Exception) -> bool:
    """Dynamo lets some errors through unwrapped, such as a failed assertion of its own."""
    files = {frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)}
    return isinstance(error, torch._dynamo.exc.TorchDynamoException) or convert_frame.__file__ in files


def _explain(error: BaseException) -> Unreplayable:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, Unreplayable):
            return cause.fresh()
        cause = getattr(cause, "inner_exception", None) or cause.__cause__ or cause.__context__
    return reasons.of(str(error), user_line(getattr(error, "real_stack", None)))
