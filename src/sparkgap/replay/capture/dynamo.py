"""Every private name of TorchDynamo that sparkgap uses. tests/contracts pins their behaviour.

Dynamo turns a method into a graph of tensor operations, guards every Python value that the method read, and
generates code that repeats its Python side effects. A call whose guards hold may therefore reuse the graph.
"""

import functools
import itertools
import logging
import os
import re
import types
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch._dynamo
from torch import fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, LambdaVariable, TensorVariable, UserFunctionVariable
from torch._dynamo.variables.base import AttributeMutationNew, VariableTracker
from torch._dynamo.variables.dicts import ConstDictVariable
from torch._dynamo.variables.functions import WrapperUserFunctionVariable
from torch._dynamo.variables.lazy import LazyVariableTracker
from torch._dynamo.variables.lists import BaseListVariable, ListVariable
from torch._dynamo.variables.optimizer import OptimizerVariable
from torch._guards import TracingContext
from torch.nn.modules import module as _modules

from sparkgap.core import locations
from sparkgap.core.torch_private import storage_id
from sparkgap.core.trees import leaves
from sparkgap.replay.capture import dynamo_rewrites, effects
from sparkgap.replay.capture.policy import Policy, StandIn
from sparkgap.report.record import Unreplayable

MISS = object()
"""What a call returns, having done nothing, when no compiled variant's guards hold."""

Compiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

_CONFIG = {
    # Dynamo skips these guards for speed. Each would let a change go unnoticed.
    "skip_nnmodule_hook_guards": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,
    "use_recursive_dict_tags_for_guards": False,
    "assume_dunder_attributes_remain_unchanged": False,
    # These would swap in another random stream, drop an assertion, or hide a failure.
    "use_numpy_random_stream": True,
    "rewrite_assert_with_torch_assert": False,
    "suppress_errors": False,
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    # A Python number that changes becomes an input of the graph. Importing torch_xla turns that off.
    "automatic_dynamic_shapes": True,
    "specialize_float": False,
    "allow_unspec_int_on_nn_module": True,
    # Each engine's recurrent layers are ordinary operators.
    "allow_rnn": True,
    # The caller sets the limits.
    "recompile_limit": 1000,
    "accumulated_recompile_limit": 1000,
    "record_runtime_overhead": False,
    "run_gc_after_compile": False,
}

_READ_REMEDY = "Keep the value as a tensor; self.log takes tensors."
_LATER_REMEDY = "A replayed step can log it, return it or append it; for a loss, use torchmetrics.functional."
_KNOWN_BREAKS = (
    (r"a result that comes later|\bLater\b", "computes with the result of a metric", _LATER_REMEDY),
    (r"an object that holds tensors", "hands tensors to a later call within an object", "Pass them in a dictionary."),
    (r"Tensor\.item\(\)|_local_scalar_dense", "reads a tensor with .item(), float() or the like", _READ_REMEDY),
    (r"tolist|\.numpy\(\)", "copies a tensor to the host", _READ_REMEDY),
    (r"Data-dependent (branch|assert|jump)", "branches on the value of a tensor", "Use torch.where, or a mask."),
    (r"[Dd]ynamic shape operator", "makes a tensor whose shape depends on data", "Use a mask of fixed shape."),
    (r"builtin operator `print`", "calls print()", "Print from a hook such as on_train_batch_end."),
    (r"Observed exception", "raises an exception when Dynamo reads it ahead of running it", ""),
    (
        r"Random\.\w+|RandomState",
        "draws from the generator of `random` or NumPy",
        "Draw with torch, or draw in on_train_batch_start and keep the number in an attribute.",
    ),
    (r"pack_padded_sequence", "packs sequences, whose lengths are data", "Pass the padded batch, and mask the result."),
)

_serial = itertools.count()


def _entry(self: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_compiling():
        return MISS
    # Dynamo does not guard the hooks for all modules unless it is made to read them.
    _ = [*_modules._global_forward_pre_hooks, *_modules._global_forward_hooks]
    _ = [*_modules._global_backward_pre_hooks, *_modules._global_backward_hooks]
    result = getattr(self, name)(*args, **kwargs)
    if isinstance(result.get("loss") if type(result) is dict else result, effects.Later) and torch.is_grad_enabled():
        raise NotImplementedError("a result that comes later")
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
        self._interception = _Interception(policy)
        self._read_at: dict[str, str | None] = {}
        self._failed_guard = ""
        self.run: Callable[[Any, str, Sequence[Any], dict[str, Any]], Any] = torch._dynamo.run(self._function)
        """Call a variant whose guards hold, or return MISS. Never compiles."""
        weak = weakref.proxy(self)  # Dynamo keeps its callbacks for the life of the process.
        dynamo_rewrites.keep_validation()
        self._compile = torch._dynamo.optimize(
            lambda graph, inputs: weak._backend(graph, inputs),
            nopython=True,
            guard_fail_fn=lambda failure: weak._on_guard_failure(failure),
            guard_export_fn=lambda guards: weak._on_guards(guards),
        )(self._function)

    def compile_and_run(self, owner: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Add a variant for the present state and call it. Raises Unreplayable before the method has any effect."""
        try:
            self._interception = _Interception(self._policy)
            with _compiling(), dynamo_rewrites.assigning_data(), self._interception.installed():
                result = self._compile(owner, name, args, kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:
            raise _explain(error) from error
        if result is MISS:
            if os.environ.get("TORCHDYNAMO_DISABLE") == "1" or torch._dynamo.config.disable:
                raise Unreplayable("runs with Dynamo switched off", remedy="Unset TORCHDYNAMO_DISABLE.")
            raise Unreplayable("is skipped by Dynamo, as a function that keeps a generator or uses no tensor is")
        return result

    def last_change(self) -> tuple[str, str | None]:
        """Name the Python value that caused the latest recompile, and the line that reads it."""
        check = _plain(re.sub(r"^\d+/\d+(_\d+)?: ", "", self._failed_guard).split("  # ")[0].partition("\n")[0])
        name = max((name for name in self._read_at if name in check and name != "self"), key=len, default=None)
        described = name or check
        for position, parameter in enumerate(self._parameters):
            described = described.replace(f"args[{position}]", parameter)
        return described, self._read_at.get(name or "")

    def release(self) -> None:
        torch._dynamo.reset_code(self._function.__code__)

    def _backend(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self._interception.check(graph)
        return self._compiler(graph, inputs)

    def _on_guard_failure(self, failure: Any) -> None:
        self._failed_guard = failure.reason

    def _on_guards(self, guards: Any) -> None:
        self._read_at.update({_plain(g.name): _user_line(g.user_stack) for g in guards if g.name and g.user_stack})


class _Interception:
    """Applies a policy while Dynamo traces one variant."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._grown: list[tuple[list[Any], str | None]] = []
        self._before_update: set[fx.Node] | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        stock_load, stock_call = InstructionTranslatorBase._load_attr, InstructionTranslatorBase.call_function
        stock_finish = OutputGraph.compile_subgraph

        def load(tx: Any, attribute: Any) -> None:
            owner, name = tx.stack[-1], getattr(attribute, "argval", attribute)  # torch 2.9 passes the instruction.
            stand_in = self._growth(owner, name) or _located(self._policy.attribute, _value(owner), name)
            if stand_in is None:
                return stock_load(tx, attribute)
            tx.pop()
            tx.push(LambdaVariable(lambda *args, **kwargs: self._inline(tx, stand_in, owner, name, args, kwargs)))

        def call(tx: Any, callee: Any, args: Any, kwargs: Any) -> None:
            if _value(callee) is len and len(args) == 1 and type(args[0].realize()) is ListVariable:
                # Dynamo would first ask whether the items are constants, and so guard each string of a batch.
                return tx.push(ConstantVariable.create(len(args[0].items)))
            stand_in = _located(self._policy.call, _value(callee))
            if stand_in is None:
                return stock_call(tx, callee, args, kwargs)
            tx.push(self._inline(tx, stand_in, callee, "__call__", args, kwargs))

        def finish(*args: Any, **kwargs: Any) -> Any:
            with _passing_strings_through():
                return stock_finish(*args, **kwargs)

        with (
            mock.patch.object(OutputGraph, "compile_subgraph", finish),
            mock.patch.object(InstructionTranslatorBase, "_load_attr", load),
            mock.patch.object(InstructionTranslatorBase, "call_function", call),
        ):
            yield

    def check(self, module: fx.GraphModule) -> None:
        """Refuse a step that could tell that calls were put off."""
        changes = InstructionTranslator.current_tx().output.side_effects
        for grown, location in self._grown:
            if id(grown) in changes.id_to_variable:
                raise Unreplayable(
                    "appends to a list that the step also reads", location, "Read it in a hook, outside the step."
                )
        for variable in changes._get_modified_vars():
            stored = [*changes.store_attr_mutations.get(variable, {}).values()]
            is_queue = variable is changes.id_to_variable.get(id(effects.queue()))
            if (
                variable.source is not None
                and not is_queue
                and not isinstance(variable.mutation_type, AttributeMutationNew)
            ):
                stored.append(variable)
            VariableTracker.visit(_refuse_later, stored)
        assigned = {name for names in changes.store_attr_mutations.values() for name in names}
        self._policy.check(lambda value: id(value) in changes.id_to_variable, assigned)
        if self._before_update is not None:
            _refuse_reading_weights(module, self._before_update)

    def _growth(self, owner: Any, name: str) -> StandIn | None:
        """Appending need not look at a list, so its length, which changes at every step, is not guarded."""
        if name not in ("append", "extend") or owner.is_realized() or owner.peek_type() is not list:
            return None
        grown = owner.peek_value()
        if (
            grown is effects.queue()
            or id(grown) in InstructionTranslator.current_tx().output.side_effects.id_to_variable
        ):
            return None
        install_guard(owner.source.make_guard(GuardBuilder.TYPE_MATCH))
        self._grown.append((grown, _user_line(TracingContext.extract_stack())))
        return effects.store_later

    def _inline(self, tx: Any, stand_in: StandIn, owner: Any, name: str, args: Any, kwargs: Any) -> Any:
        if stand_in is effects.update_later and self._before_update is None:
            self._before_update = set(tx.output.graph.nodes)
        # The name comes first, because Dynamo looks at, and so guards, the first argument of any call.
        function: Any = stand_in
        return UserFunctionVariable(function).call_function(tx, [ConstantVariable.create(name), owner, *args], kwargs)


@contextmanager
def _passing_strings_through() -> Iterator[None]:
    """Keep Dynamo from looking at, and so guarding, the strings that a step only returns or stores."""
    stock_realize = LazyVariableTracker.realize_all

    def realize(value: Any, cache: Any = None, **options: Any) -> Any:
        is_unread = type(value) is LazyVariableTracker and not value.is_realized() and value.peek_type() is str
        return value if is_unread else stock_realize(value, cache, **options)

    with (
        mock.patch.object(LazyVariableTracker, "realize_all", realize),
        mock.patch.object(BaseListVariable, "is_python_constant", lambda _: False),
        mock.patch.object(ConstDictVariable, "is_python_constant", lambda _: False),
    ):
        yield


def _value(variable: Any) -> Any:
    """The object behind a variable whose attribute is read, or which is called. Either makes Dynamo guard it."""
    variable = variable.realize()
    return (
        torch.Tensor if isinstance(variable, TensorVariable) else vars(variable).get("value", vars(variable).get("fn"))
    )


def _located(question: Callable[..., StandIn | None], *args: Any) -> StandIn | None:
    try:
        return question(*args)
    except Unreplayable as cause:
        cause.location = _user_line(TracingContext.extract_stack())
        raise


def _refuse_later(variable: Any) -> None:
    if variable.is_realized() and type(vars(variable).get("value")) is effects.Later:
        raise Unreplayable("stores the result of a metric", remedy=_LATER_REMEDY)


def _refuse_reading_weights(module: fx.GraphModule, before_update: set[fx.Node]) -> None:
    values = map(example, module.graph.find_nodes(op="placeholder"))
    weights = {storage_id(v) for v in values if isinstance(v, torch.nn.Parameter) or getattr(v, "requires_grad", False)}
    for node in module.graph.nodes:
        values = map(example, () if node in before_update or node.op == "output" else node.all_input_nodes)
        if any(isinstance(value, torch.Tensor) and storage_id(value) in weights for value in values):
            raise Unreplayable(
                "uses a weight after an optimizer's step", node_location(node), "Move that out of the step function."
            )


def is_checkpoint(node: fx.Node) -> bool:
    return node.target is torch.ops.higher_order.tag_activation_checkpoint


def example(node: fx.Node) -> Any:
    """A node's value at trace time: fake tensors and symbolic numbers."""
    return node.meta.get("example_value")


def node_location(node: fx.Node) -> str | None:
    frames = re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
    return locations.innermost((file, int(line)) for file, line in frames)


def gives_other_memory(node: fx.Node) -> bool:
    """torch 2.14 writes `tensor.data = other` with an operator of its own."""
    return node.target in ("set_", torch.Tensor.set_, "resize_") or "aten.shallow_copy_data_" in str(node.target)


def is_detach(node: fx.Node) -> bool:
    return node.target in ("detach", torch.detach, torch._C._autograd._get_data_attr)  # type: ignore[attr-defined]


def is_opaque(node: fx.Node) -> bool:
    """Whether a node may run Python that Dynamo has not read, and so does not guard."""
    if node.op != "call_function":
        return node.op == "call_module"
    target: Any = node.target
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(target).split(".")[0] not in ("aten", "prims")
    if "trampoline" in getattr(target, "__name__", ""):
        return True
    package = (getattr(target, "__module__", None) or "torch").split(".")[0]
    return package not in ("torch", "operator", "_operator", "math", "builtins", "einops", "sparkgap")


@contextmanager
def _compiling() -> Iterator[None]:
    stock_call, stock_make = WrapperUserFunctionVariable.call_function, OutputGraph.__init__
    stock_list = ListVariable.call_method

    def call_wrapper(self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        # Dynamo looks through a cache and calls the function afresh. Libraries cache pure functions; users may not.
        cached = self.wrapper_obj
        if isinstance(cached, functools._lru_cache_wrapper) and locations.is_users(cached):
            raise Unreplayable(
                f"calls {cached.__name__}(), whose cache Dynamo would bypass",
                _user_line(TracingContext.extract_stack()),
                "Compute the value once, outside the step.",
            )
        return stock_call(self, tx, *args, **kwargs)

    def call_list(self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        # torch 2.14 unpacks `[*mapping]` without a guard on its keys.
        if name == "extend" and len(args) == 1 and isinstance(args[0], ConstDictVariable):
            args[0].unpack_var_sequence(tx)
        return stock_list(self, tx, name, args, kwargs)

    def make_graph(self: Any, *args: Any, one_graph: bool = False, **options: Any) -> None:
        # Since torch 2.10 this flag overrides the two settings that make a read of a tensor a break.
        stock_make(self, *args, **options)

    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)  # Dynamo logs pages about each failure, which the report states in a line.
    try:
        with (
            torch._dynamo.config.patch(_CONFIG),
            warnings.catch_warnings(),
            dynamo_rewrites.rewriting(),
            mock.patch.object(WrapperUserFunctionVariable, "call_function", call_wrapper),
            mock.patch.object(OutputGraph, "__init__", make_graph),
            mock.patch.object(ListVariable, "call_method", call_list),
            # It would tokenize each source file, for the sake of a log line.
            mock.patch("torch._dynamo.symbolic_convert.get_funcname", lambda *_: None),
            # It would flush the processor's caches to time the guards, for the sake of another.
            mock.patch("torch._dynamo.guards.profile_guard_manager", lambda *_: 0.0),
            # It would write capturable=True into the groups of an optimizer that the step changes.
            mock.patch.object(OptimizerVariable, "_set_capturable", lambda *_: None),
        ):
            warnings.filterwarnings("ignore", module=r"torch\._(dynamo|subclasses)")
            yield
    finally:
        logging.disable(disabled)


def _explain(error: BaseException) -> Unreplayable:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, Unreplayable):
            return cause.fresh()
        cause = getattr(cause, "inner_exception", None) or cause.__cause__ or cause.__context__
    location = _user_line(getattr(error, "real_stack", None))
    text = str(error).split("from user code")[0]
    for pattern, reason, remedy in _KNOWN_BREAKS:
        if re.search(pattern, text):
            return Unreplayable(reason, location, remedy)
    explanation = re.search(r"Explanation: (.+)", text)
    summary = explanation[1] if explanation else next(iter(text.strip().splitlines()), type(error).__name__)
    summary = re.sub(r" at 0x[0-9a-f]+", "", summary)
    summary = re.split(r"(?<=\.) |(?<=\.`) ", summary)[0].rstrip(". ")
    return Unreplayable(f"does something that Dynamo cannot follow ({summary[:200]})", location)


def _user_line(stack: Any) -> str | None:
    return locations.innermost((frame.filename, frame.lineno) for frame in stack or ())


def _plain(source: str) -> str:
    """Write one of Dynamo's access paths as the user would."""
    source = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", source)
    source = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", source)
    return re.sub(r"\b__import_\w+\.", "", source)


def has_subgraphs(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def hides_python(node: fx.Node) -> bool:
    """`is_opaque`, for a node and the graphs that it calls."""
    root: Any = node.graph.owning_module
    called = [getattr(root, str(each.target), None) for each in node.all_input_nodes if each.op == "get_attr"]
    graphs = [module.graph for module in called if isinstance(module, fx.GraphModule)]
    return is_opaque(node) or any(hides_python(inner) for graph in graphs for inner in graph.nodes)


def symbols_in(value: Any) -> set[Any]:
    """The unknowns in the symbolic numbers that a container holds."""
    numbers = [leaf for leaf in leaves(value) if isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool)]
    return {symbol for number in numbers for symbol in number.node.expr.free_symbols}


def is_switched_off() -> bool:
    return os.environ.get("TORCHDYNAMO_DISABLE") == "1" or torch._dynamo.config.disable


def counts_list(tx: Any, callee: Any, args: Any) -> bool:
    """Answer `len` of a list. Dynamo would first ask whether the items are constants, and so guard each string."""
    is_count = _value(callee) is len and len(args) == 1 and type(args[0].realize()) is ListVariable
    if is_count:
        tx.push(ConstantVariable.create(len(args[0].items)))
    return is_count


def guarded_name(failure: str) -> str:
    """The value that a failed guard checks, as the user would write it."""
    check = _plain(re.sub(r"^\d+/\d+(_\d+)?: ", "", failure).split("  # ")[0].partition("\n")[0])
    found = re.search(r"(?:tensor '|\w+\()?([A-Za-z_][\w.]*(?:\[[^\]]*\][\w.]*)*)", check)
    return found[1] if found else "a Python value"


value_of, compiling, passing_strings_through = _value, _compiling, _passing_strings_through
