"""The user's own part in a backward pass: an `autograd.Function`, or a tensor's hook."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import fx
from torch._dynamo.exc import Unsupported
from torch._dynamo.variables import AutogradFunctionVariable, TensorVariable
from torch._dynamo.variables.higher_order_ops import AutogradFunctionApplyVariable

from sparkgap.core import locations
from sparkgap.replay.capture.dynamo import rules


@contextmanager
def stopping_at_what_is_dropped() -> Iterator[None]:
    with mock.patch.object(TensorVariable, "_method_register_hook", _stop_at_hook), rules.for_loads(_stop_at_setting):
        yield


def _stop_at_hook(*_: Any, **__: Any) -> NoReturn:
    """Dynamo would give a hook the values of this line and not of the backward pass, and call it out of turn."""
    raise Unsupported("register_hook")


def _stop_at_setting(load: rules.Load) -> None:
    if load.name in ("mark_dirty", "set_materialize_grads"):  # Dynamo ignores them.
        raise Unsupported(f"trace method `{load.name}`")


def follow_grad_mode(module: fx.GraphModule) -> None:
    """For a second derivative. Dynamo records each `backward` with gradients off, whatever autograd calls it in."""
    for owner in [each for each in module.modules() if isinstance(each, fx.GraphModule)]:
        for node in owner.graph.find_nodes(op="call_function", target=torch.ops.higher_order.autograd_function_apply):
            backward: Any = owner.get_submodule(node.args[1].target)
            for switch in backward.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled):
                backward.graph.erase_node(switch)
            backward.recompile()


def stopping_at_own_rules() -> AbstractContextManager[Any]:
    """A Function may say how its `backward` is differentiated: by another, or not at all. Dynamo would drop that."""
    stock = AutogradFunctionApplyVariable.call_function

    def call(*args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(AutogradFunctionVariable, "call_apply", _stop), rules.for_calls(_stop_at_mode):
            return stock(*args, **kwargs)

    return mock.patch.object(AutogradFunctionApplyVariable, "call_function", call)


def _stop_at_mode(call: rules.Call) -> None:
    is_mode = any(call.function is each for each in (torch.no_grad, torch.enable_grad, torch.set_grad_enabled))
    if is_mode and not call.tx.f_code.co_filename.startswith(locations.TORCH):
        _stop()


def _stop(*_: Any, **__: Any) -> NoReturn:
    raise Unsupported("a second derivative of its own")
