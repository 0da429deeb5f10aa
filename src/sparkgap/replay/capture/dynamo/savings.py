"""Spare Dynamo the work, and the imports, that serve only its logs, its debugger and Inductor."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import higher_order_ops


@contextmanager
def saving() -> Iterator[None]:
    stock_check = InstructionTranslator._throw_if_in_functorch

    def check(tx: Any) -> None:
        if torch._C._functorch.peek_interpreter_stack() is not None:  # It would first import each of its backends.
            stock_check(tx)

    with (
        # It would tokenize each source file, for the sake of a log line.
        mock.patch("torch._dynamo.symbolic_convert.get_funcname", _nothing),
        # It would flush the processor's caches to time the guards, for the sake of another.
        mock.patch("torch._dynamo.guards.profile_guard_manager", lambda *_: 0.0),
        # It would ask each tensor at each step whether its sizes are marked as dynamic. A program's never are.
        mock.patch.object(torch._C._dynamo.guards.GuardManager, "add_dimension_marking_guard", _nothing, create=True),
        # It would import Inductor, to be able to find a graph's repeated regions.
        mock.patch("torch._dynamo.graph_region_tracker.InputPickler", _nothing),
        # It would import the exporter, to leave its files out of a node's stack, and to list side effects for it.
        mock.patch("torch._dynamo.output_graph.uninteresting_files", set, create=True),
        mock.patch.object(OutputGraph, "get_replayed_side_effect_source_refs", lambda *_, **__: [], create=True),
        mock.patch.object(InstructionTranslator, "_throw_if_in_functorch", check),
        _not_importing_local_map(),
    ):
        yield


def without_debugger() -> AbstractContextManager[Any]:
    """For `torch._dynamo.optimize`, which would wrap the compiler in a tool that imports AOTAutograd."""
    return mock.patch("torch._dynamo.eval_frame.get_compiler_fn", lambda compiler: compiler)


def _not_importing_local_map() -> AbstractContextManager[Any]:
    """No value can be DTensor's `local_map` until its module is loaded."""
    kind: Any = getattr(higher_order_ops, "LocalMapWrappedHigherOrderVariable", None)
    is_loaded = "torch.distributed.tensor.experimental" in sys.modules
    return nullcontext() if is_loaded or not kind else mock.patch.object(kind, "should_wrap_in_hop", _nothing)


def _nothing(*_: Any) -> None:
    return None
