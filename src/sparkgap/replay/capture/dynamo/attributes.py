"""Patches that have Dynamo capture changes of a tensor's `data` and `requires_grad`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch import fx
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, TensorVariable

from sparkgap.core.torch_private import storage_id
from sparkgap.replay.capture import nodes
from sparkgap.replay.capture.dynamo import EXAMPLE, example, is_detach, is_in_place
from sparkgap.replay.capture.dynamo.settings import handling


@contextmanager
def assigning_data() -> Iterator[None]:
    """Record `tensor.data = value` as it is. Dynamo would write `set_`, and lose track of the old memory."""
    stock, stock_make = InstructionTranslatorBase.STORE_ATTR, TensorVariable.__init__
    stock_finish = OutputGraph.compile_subgraph
    made: list[Any] = []

    def make(variable: Any, *args: Any, **kwargs: Any) -> None:
        stock_make(variable, *args, **kwargs)
        if variable.as_proxy().node.op != "placeholder":
            made.append(variable)

    def finish(graph: Any, *args: Any, **kwargs: Any) -> Any:
        # Dynamo would read a `tensor.data` or `tensor.T` that the step keeps after the graph, from the last memory.
        if graph.graph.find_nodes(op="call_function", target=nodes.assign_data):
            for variable in made:
                variable.source = None
        return stock_finish(graph, *args, **kwargs)

    def store(tx: Any, instruction: Any) -> None:
        if instruction.argval == "data" and tx.output.current_tracer.parent is None:
            value, tensor = (each.realize() for each in tx.stack[-2:])
            if type(value) is type(tensor) is TensorVariable:
                proxies = tensor.as_proxy(), value.as_proxy()
                old, new = (proxy.node.meta[EXAMPLE] for proxy in proxies)
                # As in `module.to(device)` for a weight that is there, or in `weight.data *= mask`.
                if old is new or _is_own_data(proxies[1].node, proxies[0].node):
                    tx.popn(2)
                    return None
                is_alike = (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
                if is_alike and proxies[0].node.op == "placeholder":
                    tx.popn(2)
                    tx.output.create_proxy("call_function", nodes.assign_data, proxies, {})
                    return None
        if instruction.argval == "requires_grad" and _has_flag_already(tx.stack[-1].realize(), tx.stack[-2].realize()):
            tx.popn(2)
            return None
        return stock(tx, instruction)

    with (
        mock.patch.object(TensorVariable, "__init__", make),
        mock.patch.object(OutputGraph, "compile_subgraph", finish),
        handling("STORE_ATTR", store),
    ):
        yield


def _is_own_data(value: fx.Node, tensor: fx.Node) -> bool:
    """Two inputs may share their memory at this step alone, so the graph itself must have taken one from the other."""
    old, new = example(tensor), example(value)
    while is_in_place(value):
        value = value.all_input_nodes[0]
    is_assigned = any(user.target is nodes.assign_data for user in tensor.users)
    is_alike = (old.shape, old.stride(), storage_id(old)) == (new.shape, new.stride(), storage_id(new))
    return is_detach(value) and value.all_input_nodes == [tensor] and is_alike and not is_assigned


def _has_flag_already(tensor: Any, flag: Any) -> bool:
    if type(tensor) is not TensorVariable or not isinstance(flag, ConstantVariable):
        return False
    value = example(tensor.as_proxy().node)
    return bool(value.is_leaf and value.requires_grad is flag.value)


@contextmanager
def making_leaves() -> Iterator[None]:
    """Record `requires_grad_()` on a tensor that the step has made, as Hugging Face does for adapters' embeddings.

    Nothing fills that tensor's `.grad`, so the graph must not return it.
    """
    stock = TensorVariable.call_method

    def call(variable: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name != "requires_grad_" or not _can_become_leaf(
            variable.as_proxy().node, tx.output, [*args, *kwargs.values()]
        ):
            return stock(variable, tx, name, args, kwargs)
        proxy = tx.output.create_proxy("call_method", name, (variable.as_proxy(),), {})
        proxy.node.meta[EXAMPLE] = example(variable.as_proxy().node).requires_grad_()
        variable.requires_grad = True
        return variable

    with mock.patch.object(TensorVariable, "call_method", call):
        yield


def _can_become_leaf(node: fx.Node, output: Any, flags: list[Any]) -> bool:
    value = example(node)
    turns_on = all(isinstance(each, ConstantVariable) and each.value is True for each in flags)
    is_new = node.op != "placeholder" and [each for each in output.graph.nodes if example(each) is value] == [node]
    is_outermost = output.current_tracer.parent is None
    return turns_on and is_new and is_outermost and value.is_floating_point() and not value.requires_grad
