"""Let a second derivative pass through an `autograd.Function`. Dynamo records its `backward` with gradients off."""

import os
from contextlib import AbstractContextManager
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import fx
from torch._dynamo.exc import Unsupported
from torch._dynamo.variables import AutogradFunctionVariable
from torch._dynamo.variables.higher_order_ops import AutogradFunctionApplyVariable

from sparkgap.replay.capture.dynamo import rules

_TORCH = os.path.dirname(torch.__file__) + os.sep


def follow_grad_mode(module: fx.GraphModule) -> None:
    """Have each `backward` keep the mode that autograd calls it in."""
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
    if is_mode and not call.tx.f_code.co_filename.startswith(_TORCH):
        _stop()


def _stop(*_: Any, **__: Any) -> NoReturn:
    raise Unsupported("a second derivative of its own")
