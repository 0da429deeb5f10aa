"""Let Dynamo compile whichever frames of a step it can, and cut them where it must.

Dynamo compiles a frame up to a break, lets Python run the instruction there, and takes the rest for a new frame. A
frame that it cannot cut, as within a loop, runs as Python, and the frames that it calls get their turn.
"""

import inspect
import logging
import os
import sys
import types
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol
from unittest import mock

import torch
import torchmetrics
from torch import fx
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy
from torch._dynamo import convert_frame, pgo, trace_rules
from torch._dynamo.eval_frame import OptimizeContext
from torch._dynamo.exc import Unsupported
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.hooks import Hooks
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource, LocalSource
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.builder import VariableBuilder
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from sparkgap.core import locations, torch_private
from sparkgap.core.locations import Frame
from sparkgap.replay.capture.dynamo import (
    attributes,
    functions,
    guard_type,
    is_pythons_draw,
    is_unseen_list,
    reasons,
    rewrites,
    rules,
    settings,
    unknowns,
)
from sparkgap.report.record import Unreplayable

MAX_VARIANTS = 12
"""Of one function, or of a method for one module. Training and evaluation share them."""
MAX_CHANGES = 4
"""Of those, how many one Python value may cause."""
_MAX_FOR_ALL_MODULES = 128
_MAX_FAILURES = 8
"""Of a method, for all modules. A step may make a new module each time."""

_STANDARD = os.path.dirname(os.__file__) + os.sep
_LAYERS = os.path.join(locations.TORCH, "nn", "modules", "")
_OPTIMIZERS = os.path.join(locations.TORCH, "optim", "")
_ALWAYS_OUTSIDE = (
    locations.OURS,
    os.path.dirname(logging.__file__) + os.sep,
    *(os.path.join(locations.TORCH, *path.split("/")) for path in ("autograd/__init__.py", "utils/data/")),
    _OPTIMIZERS,
    inspect.getfile(torchmetrics.Metric),
    inspect.getfile(torchmetrics.MetricCollection),
    # It writes from addresses, whose tensors only a list that it never reads keeps alive.
    *locations.folders_of("safetensors"),
)
_ADDRESSES = {"data_ptr", "ctypes"}
"""Dynamo frees a variable after its last use, although its address may be in use for longer."""
_EXPECTED = "a call that is never compiled"
_OWN = "\0"
"""Encloses a reason and a remedy of ours, which Dynamo passes on as text."""
_RESUMED = "torch_dynamo_resume_in"
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Client(Protocol):
    def compiling(self) -> AbstractContextManager[None]: ...

    def compile(self, module: fx.GraphModule, end: Any) -> Callable[..., Any]:
        """`end` is what `found` returned for the break that ends this graph, or None."""

    def found(self, stack: Sequence[Frame], cause: Unreplayable) -> Any:
        """Take note of a break. The stack has the outermost frame first."""

    def changed(self, frame: Frame, cause: Unreplayable) -> None:
        """No variant of a function has served."""

    def passed(self, cut: Any) -> None:
        """A frame is about to run as Python, because of a break that `found` has been told of."""


@dataclass
class _History:
    """What is known about one code object, for one module."""

    variants: int = 0
    changes: Counter[str] = field(default_factory=Counter)
    """How many of the variants each Python value has caused."""
    is_given_up: bool = False
    cut: Any = None
    follows_masks: bool = True
    """Whether a shape that depends on data stays within the graph, which spares a break in each calling frame."""
    dynamic: Any = field(default_factory=lambda: defaultdict(pgo.CodeState))
    """Which numbers and sizes have changed. Modules of one class differ in those, and yet each keeps its own."""


class Frames:
    """Dynamo's callback, which it calls for each frame that has no variant whose guards hold."""

    def __init__(self, client: Client, framework: tuple[str, ...]) -> None:
        """Code in the folders `framework`, and all that it calls, runs as Python."""
        self._client: Client = weakref.proxy(client)  # Dynamo keeps its callbacks for the life of the process.
        self._outside = (*framework, *_ALWAYS_OUTSIDE)
        self._histories: dict[types.CodeType, dict[int, _History]] = {}
        self._marked: dict[int, types.CodeType] = {}
        self._failed_guard = ""
        self._has_met_mask = False
        self._end: Any = None
        self._hooks = Hooks(guard_fail_fn=self._on_guard_failure)
        self._convert = convert_frame.convert_frame_assert(self._backend, one_graph=False)
        rewrites.keep_validation()
        with torch._dynamo.config.patch(compiled_autograd=False):
            context = OptimizeContext(self, nullcontext, first_ctx=True)
        self.call: Callable[..., Any] = context(_enter)
        """Call the first argument with the others."""

    def release(self) -> None:
        for code in self._marked.values():
            torch._dynamo.reset_code(code)
        self._marked.clear()
        self._histories.clear()

    def __call__(self, frame: Any, cache_entry: Any, frame_state: Any) -> ConvertFrameReturn:
        code = frame.f_code
        if code is _enter.__code__ or code.co_flags & _RESUMABLE or _is_pythons(code.co_filename):
            return ConvertFrameReturn()
        if code.co_filename.startswith(locations.TORCH) and "_dynamo" in code.co_filename:
            return ConvertFrameReturn()
        if code.co_filename.startswith(_OPTIMIZERS) and code.co_name == "wrapper":  # Around any optimizer's step.
            return ConvertFrameReturn()
        self._marked[id(code)] = code
        if code.co_filename.startswith(self._outside):
            return ConvertFrameReturn(_FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
        owner = frame.f_locals.get("self")
        is_module = isinstance(owner, torch.nn.Module)
        if is_module and code.co_name == "__init__":
            return ConvertFrameReturn(_FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
        if code not in self._histories and trace_rules.check(code) and not (is_module and _has_layers(code, owner)):
            return ConvertFrameReturn()
        histories = self._histories.setdefault(code, {})
        history = histories.get(key := id(owner) if is_module else 0)
        if history is None:
            failed = [each for each in histories.values() if each.is_given_up]
            history = failed[-1] if len(failed) >= _MAX_FAILURES else histories.setdefault(key, _History())
        if history.is_given_up or torch._C._len_torch_dispatch_stack():
            self._client.passed(history.cut)
            return ConvertFrameReturn(apply_to_code=False)
        if not convert_frame.has_tensor_in_frame(frame):
            return ConvertFrameReturn(apply_to_code=not history.variants)
        here: list[Frame] = [(code.co_filename, code.co_firstlineno)]
        if not _ADDRESSES.isdisjoint(code.co_names):
            return self._give_up(history, here, _own(Unreplayable("works with the address of a tensor or an array")))
        name, changes = max(history.changes.items(), key=lambda item: item[1], default=("the module", 0))
        total = sum(each.variants for each in histories.values())
        if changes == MAX_CHANGES or history.variants == MAX_VARIANTS or total >= _MAX_FOR_ALL_MODULES:
            self._client.changed(here[0], reasons.restless(name))
            return self._give_up(history, here, _own(reasons.restless(name)))
        self._failed_guard, self._has_met_mask = "", False
        try:
            with self._client.compiling(), _compiling(history), self._intercepting():
                result = self._convert(frame, cache_entry, self._hooks, frame_state)
        except Exception as error:  # Python then runs the frame, and raises the error if it is the user's own.
            if history.follows_masks and self._has_met_mask:
                history.follows_masks = False
                return self(frame, cache_entry, frame_state)
            if isinstance(inner := getattr(error, "inner_exception", None), Unreplayable) and inner.location:
                file, _, line = inner.location.rpartition(":")
                return self._give_up(history, [(file, int(line))], _own(inner))
            return self._give_up(history, _frames(getattr(error, "real_stack", None)) or here, str(error))
        history.variants += 1
        if history.variants > 1:
            history.changes[name := reasons.guarded_name(self._failed_guard)] += 1
            self._client.changed(here[0], reasons.restless(name))
        return result if result.guarded_code else self._give_up(history, here, _EXPECTED)

    def _give_up(self, history: _History, stack: list[Frame], message: str) -> ConvertFrameReturn:
        history.is_given_up, history.cut = True, self._found(stack, message)
        self._client.passed(history.cut)
        return ConvertFrameReturn(apply_to_code=False)

    def _found(self, stack: list[Frame], message: str) -> Any:
        if _EXPECTED in message or _Unseen.__name__ in message:
            return None
        callers: list[Frame] = []
        frame: Any = sys._getframe()
        while frame and frame.f_code is not _enter.__code__:
            callers.insert(0, (frame.f_code.co_filename, frame.f_lineno))
            frame = frame.f_back
        inside = next(index for index, (file, _) in enumerate(callers) if file == __file__)
        return self._client.found([*callers[:inside], *stack], _explain(message))

    def _backend(self, module: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        for node in module.graph.find_nodes(op="call_function", target=_mark):
            module.graph.erase_node(node)
        if unknowns.guesses_shapes(module):
            raise Unreplayable(_EXPECTED)
        functions.follow_grad_mode(module)
        return self._client.compile(module, self._end)

    def _on_guard_failure(self, failure: Any) -> None:
        self._failed_guard = self._failed_guard or failure.reason  # The variant that was used last comes first.

    def _stop_at(self, call: rules.Call) -> Any:
        target = settings.value_of(call.callee)
        if is_pythons_draw(target):  # Dynamo would draw in float32.
            raise Unsupported(f"Random.{target.__name__}")
        is_outside = any(file.startswith(self._outside) for file in _files_of(target))
        if type(call.callee) is _Unseen or (is_outside and not call.tx.f_code.co_filename.startswith(self._outside)):
            raise Unsupported(_EXPECTED)
        try:
            return call.proceed()
        except Unreplayable as cause:
            raise Unsupported(_own(cause)) from None

    @contextmanager
    def _intercepting(self) -> Iterator[None]:
        stock_finish, stock_unknown = OutputGraph.compile_subgraph, ShapeEnv.create_unbacked_symint
        stock_wrap = VariableBuilder._wrap

        def finish(output: Any, tx: Any, reason: Any, *args: Any, **kwargs: Any) -> Any:
            self._end = self._found(_frames(reason.user_stack), reason.reason) if reason.graph_break else None
            if self._end is not None:  # Dynamo calls no empty graph, which would hide when this break is passed.
                output.create_node("call_function", _mark, (), {})
            with settings.passing_strings_through():
                return stock_finish(output, tx, reason, *args, **kwargs)

        def wrap(builder: Any, value: Any) -> Any:
            # A break amid `rows.append(...)` hands on the method, which is a new object each time.
            is_handed_on = isinstance(builder.source, LocalSource) and isinstance(value, types.BuiltinMethodType)
            if not is_handed_on or not isinstance(value.__self__, list | dict | set | deque | str):
                return stock_wrap(builder, value)
            builder.install_guards(GuardBuilder.TYPE_MATCH)
            return _Unseen(source=builder.source)

        def unknown_size(*args: Any, **kwargs: Any) -> Any:
            self._has_met_mask = True
            return stock_unknown(*args, **kwargs)

        with (
            mock.patch.object(VariableBuilder, "_wrap", wrap),
            mock.patch.object(ShapeEnv, "create_unbacked_symint", unknown_size),
            mock.patch.object(OutputGraph, "compile_subgraph", finish),
            rules.for_loads(_growth),
            rules.for_calls(self._stop_at),
        ):
            yield


@contextmanager
def _compiling(history: _History) -> Iterator[None]:
    with (
        convert_frame.compile_lock,
        settings.compiling(),
        attributes.assigning_data(),
        functions.stopping_at_own_rules(),
        # It would compute NumPy's calls with torch, whose dtypes and results differ.
        torch._dynamo.config.patch(trace_numpy=False),
        torch._dynamo.config.patch(capture_dynamic_output_shape_ops=history.follows_masks),
        mock.patch.object(pgo, "get_code_state", lambda: history.dynamic),
    ):
        yield


def apart(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function as one that is never compiled, however it is called, and whose call is no news to the user."""
    return torch.compiler.disable(function, reason=_EXPECTED)


def can_compile() -> bool:
    """A frame's guards do not cover the hooks for all modules."""
    return not (torch_private.has_global_hooks() or settings.is_switched_off())


def _own(cause: Unreplayable) -> str:
    return _OWN.join(["", cause.reason, cause.remedy, ""])


def _explain(message: str) -> Unreplayable:
    if _OWN in message:
        reason, remedy = message.split(_OWN)[1:3]
        return Unreplayable(reason, remedy=remedy)
    return reasons.of(message)


def _enter(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _mark() -> None:
    """Stands in a graph so that it is not empty."""


class _Unseen(VariableTracker):
    """A method that Python is to call, of an object that Dynamo has not looked at."""


def _growth(load: rules.Load) -> Any:
    """Leave it to Python to append to a list that outlives the frame."""
    owner = load.owner
    if load.name not in ("append", "extend") or not is_unseen_list(owner):
        return None
    if not owner.peek_value() or isinstance(owner.source, LocalSource):
        return None
    guard_type(owner)
    return _Unseen(source=AttrSource(owner.source, load.name))


def _is_pythons(file: str) -> bool:
    is_standard = file.startswith(_STANDARD) and "-packages" not in file and not file.startswith(_ALWAYS_OUTSIDE)
    return is_standard or file.startswith("<frozen")


def _has_layers(code: types.CodeType, module: torch.nn.Module) -> bool:
    """Dynamo skips all of torch's own frames, and so a whole nn.Sequential that Python calls."""
    is_forward = code.co_name == "forward" or code.co_name.startswith(f"{_RESUMED}_forward")
    return is_forward and code.co_filename.startswith(_LAYERS) and bool(module._modules)


def _files_of(callee: Any) -> list[str]:
    """Where a callable is defined, and the function within its decorators."""
    function = type(callee).forward if isinstance(callee, torch.nn.Module) else getattr(callee, "__func__", callee)
    functions = (function, inspect.unwrap(function)) if isinstance(function, types.FunctionType) else ()
    return [each.__code__.co_filename for each in functions if isinstance(each, types.FunctionType)]


def _frames(stack: Any) -> list[Frame]:
    return [(frame.filename, frame.lineno) for frame in stack or ()]
