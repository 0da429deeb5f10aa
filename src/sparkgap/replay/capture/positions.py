"""Index by a tensor of positions in the place of a number, so that one program serves each value of the number."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from sparkgap.core.torch_private import storage_id
from sparkgap.core.trees import tensors_in
from sparkgap.replay.capture import dynamo
from sparkgap.replay.capture.dynamo import example, faking, unknowns


def keep_scalars_on_device(graph: fx.Graph, device: torch.device) -> None:
    """For `x[i]` and `x[i] = value` with a 0-d tensor `i`."""
    for node in graph.nodes:
        given: Any = fx.map_arg(node.args, example) if node.target in (operator.getitem, operator.setitem) else [None]
        if not isinstance(given[0], Tensor) or given[0].device.type != device.type or unknowns.depends_on_data(given):
            continue
        position = faking.position_of_scalar(dynamo.subscripts_of(given[1]))
        if position is None:
            continue
        subscripts = dynamo.subscripts_of(node.args[1])
        operands = (node.args[0], subscripts[position], subscripts[:position], subscripts[position + 1 :], False)
        if node.target is operator.setitem:
            node.target, node.args = put, (*operands, node.args[2])
        elif may_be_a_copy(node):
            node.target, node.args = take, operands
            dynamo.set_example(node, dynamo.stand_in(example(node)))


def may_be_a_copy(view: fx.Node) -> bool:
    """Whether the view stays within the graph, and nothing writes to its memory while it is in use."""
    memory, users, node = storage_id(example(view)), set(view.users), view
    is_written = dynamo.count_writes([view]) > 0
    while users:
        node = node.next
        result = example(node.all_input_nodes[0] if node.target in (operator.setitem, put) else node)
        is_alias = memory in map(storage_id, tensors_in(result))
        if node.op == "output" or (is_written and (is_alias or result is None)):
            return False
        if node in users:
            users = (users - {node}) | (set(node.users) if is_alias else set())
    return True


def take(tensor: Tensor, rows: Tensor, before: Any, after: Any, is_slice: bool) -> Tensor:
    taken = tensor[_index(before, rows.view(-1), after)]
    return taken if is_slice else taken.reshape(tensor[_index(before, 0, after)].shape)


def put(tensor: Tensor, rows: Tensor, before: Any, after: Any, is_slice: bool, value: Any) -> None:
    if isinstance(value, Tensor):
        value = value.to(tensor.dtype)
        if not is_slice:
            row = torch.empty_like(tensor[_index(before, 0, after)])
            row[...] = value
            value = row.reshape(tensor[_index(before, slice(1), after)].shape)
    tensor[_index(before, rows.view(-1), after)] = value


def _index(before: Any, subscript: Any, after: Any) -> tuple[Any, ...]:
    return (*before, subscript, *after)
