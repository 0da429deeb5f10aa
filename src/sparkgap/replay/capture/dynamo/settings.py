"""How Dynamo is set up for a compile, be it of a whole step or of a frame."""

import dis
import functools
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch._dynamo
from torch._dynamo import guards
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import is_from_defaults
from torch._dynamo.symbolic_convert import (
    InliningGeneratorInstructionTranslator,
    InliningInstructionTranslator,
    InstructionTranslator,
    compare_op_handlers,
)
from torch._dynamo.variables import TensorVariable
from torch._dynamo.variables.dicts import ConstDictVariable
from torch._dynamo.variables.functions import WrapperUserFunctionVariable
from torch._dynamo.variables.lazy import LazyVariableTracker
from torch._dynamo.variables.lists import BaseListVariable, ListVariable
from torch._dynamo.variables.user_defined import UserDefinedObjectVariable
from torch._guards import TracingContext

from sparkgap.core import locations
from sparkgap.replay.capture.dynamo import (
    answers,
    arrays,
    corrections,
    functions,
    handlers,
    hugging_face,
    keys,
    object_of,
    objects,
    oversights,
    regions,
    rewrites,
    savings,
    synonyms,
)
from sparkgap.replay.capture.dynamo.guards import fewer_guards
from sparkgap.report.record import Unreplayable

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
    "force_parameter_static_shapes": True,
    # A Python number that changes becomes an input of the graph. Importing torch_xla turns that off.
    "automatic_dynamic_shapes": True,
    "specialize_float": False,
    "allow_unspec_int_on_nn_module": True,
    # Each engine's recurrent layers are ordinary operators.
    "allow_rnn": True,
    # Newer versions would rewrite the operators of optimizers into ones that only Inductor takes with a number.
    "enable_dynamo_decompositions": False,
    # The caller sets the limits.
    "recompile_limit": 1000,
    "accumulated_recompile_limit": 1000,
    "record_runtime_overhead": False,
    "run_gc_after_compile": False,
    # Work that serves only Inductor and the logs.
    "use_graph_deduplication": False,
    "track_nodes_for_deduplication": False,
    "side_effect_replay_policy": "silent",
    "invalidate_compile_context_weakrefs": False,  # So it would decide, once it had imported each of its backends.
}
"""Older versions lack some."""


@contextmanager
def compiling() -> Iterator[None]:
    stock_call, stock_make = WrapperUserFunctionVariable.call_function, OutputGraph.__init__
    stock_list, stock_by_id = ListVariable.call_method, guards.match_on_id_for_tensor

    def call_wrapper(self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        # Dynamo looks through a cache and calls the function afresh. Libraries cache pure functions; users may not.
        cached = self.wrapper_obj
        if isinstance(cached, functools._lru_cache_wrapper) and locations.is_users(cached):
            raise Unreplayable(
                f"calls {cached.__name__}(), whose cache Dynamo would bypass",
                present_line(),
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

    changes: list[AbstractContextManager[Any]] = [
        torch._dynamo.config.patch({k: v for k, v in _CONFIG.items() if hasattr(torch._dynamo.config, k)}),
        warnings.catch_warnings(),
        rewrites.rewriting(),
        answers.answering(),
        synonyms.respelling(),
        corrections.correcting(),
        objects.keeping_track(),
        functions.stopping_at_what_is_dropped(),
        handlers.stopping_at_factorisations(),
        keys.looking_up(),
        oversights.guarding(),
        arrays.as_in_numpy(),
        hugging_face.capturing(),
        regions.allowing_restored_attributes(),
        fewer_guards(),
        savings.saving(),
        mock.patch.object(WrapperUserFunctionVariable, "call_function", call_wrapper),
        mock.patch.object(OutputGraph, "__init__", make_graph),
        mock.patch.object(ListVariable, "call_method", call_list),
        # It would compile for each value of an integer that is reached through a global, such as a script's counter.
        mock.patch("torch._dynamo.variables.builder.is_int_specialization_case", lambda _, at: is_from_defaults(at)),
        # It would write capturable=True into an optimizer's groups, and move its counts to the device.
        mock.patch("torch._dynamo.variables.builder.OptimizerVariable", UserDefinedObjectVariable),
        mock.patch("torch._dynamo.variables.builder.OptimizerSource", lambda source: source),
        # It knows a key of a dictionary by its identity, and so too that key's gradient, which is always new.
        mock.patch.object(guards, "match_on_id_for_tensor", lambda g: stock_by_id(g) and ".grad" not in g.name),
    ]
    with ExitStack() as stack:  # Python cannot compile a `with` of so many.
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)  # Dynamo logs pages about each failure, which the report states in a line.
        for change in changes:
            stack.enter_context(change)
        warnings.filterwarnings("ignore", module=r"torch\._(dynamo|subclasses)")
        yield


@contextmanager
def passing_strings_through() -> Iterator[None]:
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


@contextmanager
def handling(instruction: str, handler: Callable[[Any, Any], None]) -> Iterator[None]:
    """Dynamo binds the handler of each of Python's instructions as it makes a class."""
    with ExitStack() as stack:
        for kind in (InstructionTranslator, InliningInstructionTranslator, InliningGeneratorInstructionTranslator):
            table = list(kind.dispatch_table)
            table[dis.opmap[instruction]] = handler
            stack.enter_context(mock.patch.object(kind, "dispatch_table", table))
        yield


def checking_comparisons(check: Callable[[Any], None]) -> AbstractContextManager[Any]:
    """Show `check` each operand of `<`, `==`, `in` and their like. Dynamo binds their handlers at its import."""

    def compare(stock: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        for each in args:
            check(each)
        return stock(tx, args, kwargs)

    checked = {name: functools.partial(compare, each) for name, each in compare_op_handlers.items() if "is" not in name}
    return mock.patch.dict(compare_op_handlers, checked)


def value_of(variable: Any) -> Any:
    """The object behind a variable whose attribute is read, or which is called. Either makes Dynamo guard it."""
    return torch.Tensor if isinstance(variable.realize(), TensorVariable) else object_of(variable)


def is_forced_eager() -> bool:
    return torch._dynamo.eval_frame._stance.stance == "force_eager"


def is_switched_off() -> bool:
    return is_forced_eager() or os.environ.get("TORCHDYNAMO_DISABLE") == "1" or torch._dynamo.config.disable


def present_line() -> str | None:
    """The user's line that Dynamo is reading."""
    return user_line(TracingContext.extract_stack())


def user_line(stack: Any) -> str | None:
    return locations.innermost((frame.filename, frame.lineno) for frame in stack or ())
