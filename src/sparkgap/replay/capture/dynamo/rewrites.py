"""Patches that have Dynamo capture code at which it would break."""

import inspect
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import distributions, fx
from torch._dynamo.eval_frame import TorchPatcher
from torch._dynamo.exc import Unsupported
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import (
    ConstantVariable,
    TensorVariable,
    UserDefinedClassVariable,
    UserDefinedObjectVariable,
    UserFunctionVariable,
)
from torch.distributions import Distribution, constraints
from torch.distributions.utils import lazy_property
from torch.nn import functional as F

from sparkgap.replay.capture import masks, nodes
from sparkgap.replay.capture.dynamo import EXAMPLE, example, faking, masking, object_of, rules, stand_ins, subscripts_of

_VALIDATING = {
    Distribution.__init__.__code__: (torch._is_all_true, "a value of {param} that its constraint does not allow"),
    Distribution._validate_sample.__code__: (torch._is_all_true, "a sample outside its support"),
    distributions.Geometric.__init__.__code__: ("all", "a value of probs that is not positive"),
    distributions.ContinuousBernoulli.__init__.__code__: ("all", "a value of probs outside 0 to 1"),
}
"""Functions that raise ValueError unless the result of an operation is true, and what they have then been given."""


def keep_validation() -> None:
    """Call this before `torch._dynamo.optimize`, whose first use turns torch.distributions' checks off for good."""
    with mock.patch.object(Distribution, "set_default_validate_args", lambda _: None):
        TorchPatcher.patch()


@contextmanager
def rewriting() -> Iterator[None]:
    """A graph that is captured in the block can be run as it stands, in whole or in part."""
    with (
        masking.marking(),  # It sees an index last, once constant masks are gone.
        faking.answering_for_data(),
        _standing_in(),
        rules.for_calls(_validate_later),
        _indexing_by_constants(),
        _stopping_at_packed_sequences(),
    ):
        yield


@contextmanager
def _standing_in() -> Iterator[None]:
    stock = InstructionTranslatorBase.inline_user_function_return

    def inline(tx: Any, function: Any, args: Any, kwargs: Any, *rest: Any, **options: Any) -> Any:
        stand_in: Any = stand_ins.for_code(function.get_code())
        if stand_in:
            caller = tx.symbolic_locals.get("self", ConstantVariable.create(None))
            result = stock(tx, UserFunctionVariable(stand_in), [caller, *args], kwargs)
            if not (isinstance(result, ConstantVariable) and result.value is NotImplemented):
                return result
        return stock(tx, function, args, kwargs, *rest, **options)

    with mock.patch.object(InstructionTranslatorBase, "inline_user_function_return", inline):
        yield


@contextmanager
def _stopping_at_packed_sequences() -> Iterator[None]:
    """Their operators read the lengths from memory that Dynamo's stand-ins lack, which ends the process."""
    stock = OutputGraph.create_proxy

    def create(graph: Any, kind: str, target: Any, args: Any, *rest: Any, **options: Any) -> Any:
        name = getattr(target, "__name__", "")
        is_recurrent = name in ("lstm", "gru", "rnn_tanh", "rnn_relu") and len(args) == 9
        if name in ("_pack_padded_sequence", "_pad_packed_sequence") or (is_recurrent and type(args[3]) is not bool):
            raise Unsupported("pack_padded_sequence")
        return stock(graph, kind, target, args, *rest, **options)

    with mock.patch.object(OutputGraph, "create_proxy", create):
        yield


def _validate_later(call: rules.Call) -> Any:
    tx, args = call.tx, call.args
    if _checks_tensor(call.callee, args) and not call.kwargs:
        _require(tx, args[0].call_method(tx, "all", [], {}), "A check", "has failed.")
        return ConstantVariable.create(None)
    if call.function is F.gaussian_nll_loss:  # As one operation, it would hide its check.
        call.callee = UserFunctionVariable(F.gaussian_nll_loss)
    if tx.f_code is F.gaussian_nll_loss.__code__ and call.function is torch.any:
        holds = args[0].call_method(tx, "logical_not", [], {}).call_method(tx, "all", [], {})
        _require(tx, holds, "gaussian_nll_loss", "got a negative variance.")
        return ConstantVariable.create(False)
    if tx.f_code not in _VALIDATING:
        return None
    if (answer := _about_a_class(call.callee.realize(), args)) is not None:
        return answer
    (test, given), result, names = _VALIDATING[tx.f_code], call.proceed(), tx.symbolic_locals
    if not isinstance(result, TensorVariable) or result.as_proxy().node.target != test:
        return result
    given = given.format(param=names["param"].as_python_constant()) if "{" in given else given
    _require(tx, result, names["self"].python_type().__name__, f"got {given}.")
    return ConstantVariable.create(True)


def _require(tx: Any, holds: Any, subject: str, complaint: str) -> None:
    tx.output.create_proxy("call_function", nodes.require, (holds.as_proxy(), subject, complaint), {})


def _checks_tensor(callee: Any, args: Any) -> bool:
    """Hugging Face's models count an image's tokens in this way."""
    is_check = object_of(callee) is torch._check_tensor_all and len(args) == 1
    return is_check and isinstance(args[0].realize(), TensorVariable) and args[0].dtype == torch.bool


def _about_a_class(callee: Any, args: Any) -> Any:
    """Answer the two questions with which a distribution chooses what to check. Dynamo can follow neither."""
    function = object_of(callee)
    if function is constraints.is_dependent:
        return ConstantVariable.create(issubclass(args[0].python_type(), type(constraints.dependent)))
    if function is getattr and isinstance(args[0], UserDefinedClassVariable):
        found = inspect.getattr_static(args[0].value, args[1].as_python_constant(), None)
        return UserDefinedObjectVariable(found) if isinstance(found, lazy_property) else None
    return None


@contextmanager
def _indexing_by_constants() -> Iterator[None]:
    stock = OutputGraph.create_proxy

    def constant(graph: Any, on_host: torch.Tensor, like: torch.Tensor) -> fx.Proxy:
        proxy = stock(graph, "call_function", nodes.constant(on_host, like), (), {})
        with graph.fake_mode:
            proxy.node.meta[EXAMPLE] = torch.empty(on_host.shape, dtype=on_host.dtype, device=like.device)
        return proxy

    def create(graph: Any, kind: str, target: Any, args: Any, *rest: Any, **options: Any) -> Any:
        is_read = target is operator.getitem
        # A number is written through a mask more cheaply than through indices.
        is_write = target is operator.setitem and isinstance(args[2], fx.Proxy)
        if (is_read or is_write) and isinstance(args[0], fx.Proxy):
            indexed, subscripts = example(args[0].node), subscripts_of(args[1])
            plain = tuple(each.node if isinstance(each, fx.Proxy) else each for each in subscripts)
            if isinstance(indexed, torch.Tensor) and (found := masks.as_indices(indexed, plain, example)):
                new = [[each] for each in subscripts]
                for position, indices in found.items():
                    new[position] = [constant(graph, each, indexed) for each in indices]
                args = (args[0], tuple(each for group in new for each in group), *args[2:])
        return stock(graph, kind, target, args, *rest, **options)

    with mock.patch.object(OutputGraph, "create_proxy", create):
        yield
