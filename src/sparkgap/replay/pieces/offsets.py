"""Make an index or a slice that keeps moving, such as a queue's, an input of the program: a tensor of positions."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from sparkgap.core.trees import tensors_in
from sparkgap.replay.capture import positions
from sparkgap.replay.capture.dynamo import example, unknowns
from sparkgap.replay.pieces import facts
from sparkgap.replay.pieces.facts import Facts


def take_as_inputs(graph: fx.Graph, device: torch.device) -> None:
    sizes = facts.sizes_of(graph)
    for node in list(graph.nodes):
        if node.target in (torch.select, "select") and len(node.args) == 3 and type(node.args[1]) is int:
            _as_subscript(node)
        if node.target not in (operator.getitem, operator.setitem):
            continue
        subject, index = node.args[:2]
        tensor = example(subject) if isinstance(subject, fx.Node) else None
        if not isinstance(tensor, Tensor) or tensor.device.type != device.type or unknowns.symbols_in(tensor.shape):
            continue
        items = list(index) if isinstance(index, tuple) else [index]
        moving = [position for position, item in enumerate(items) if _nodes_in(item)]
        if len(moving) != 1 or any(isinstance(item, list | bool) for item in items):
            continue
        (position,) = moving
        if not all(_is_moving_integer(example(each), sizes) for each in _nodes_in(items[position])):
            continue
        if node.target is operator.getitem and not positions.may_be_a_copy(node):
            continue
        with graph.inserting_before(node):
            rows = graph.call_function(_rows, (items[position], tensor.shape[_dimension(items, position, tensor)]))
            form = (tuple(items[:position]), tuple(items[position + 1 :]), isinstance(items[position], slice))
            function = positions.take if node.target is operator.getitem else positions.put
            result = graph.call_function(function, (subject, rows, *form, *node.args[2:]))
        facts.give(rows, Facts("host", "host"))
        result.meta = dict(node.meta)
        shapes = [each.shape for each in tensors_in([example(node), *map(example, node.all_input_nodes)])]
        needs_grad = function is positions.take and example(node).requires_grad
        lifts = tensor.dtype != torch.float64 and any(
            facts.is_number(example(each), sizes) for each in _nodes_in(node.args[2:])
        )
        facts.give(result, Facts(needs_grad=needs_grad, is_changing=bool(unknowns.symbols_in(shapes)), lifts=lifts))
        node.replace_all_uses_with(result)
        graph.erase_node(node)


def _as_subscript(select: fx.Node) -> None:
    """Dynamo writes `tensor[index]` so where the index changes."""
    tensor: Any
    dimension: Any
    tensor, dimension, index = select.args
    before = [slice(None)] * (dimension % example(tensor).dim())
    select.op, select.target, select.args = "call_function", operator.getitem, (tensor, (*before, index))


def _nodes_in(item: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(item, found.append)
    return found


def _is_moving_integer(value: Any, sizes: set[Any]) -> bool:
    return isinstance(value, torch.SymInt) and facts.is_number(value, sizes)


def _dimension(items: list[Any], position: int, tensor: Tensor) -> int:
    if any(item is Ellipsis for item in items[:position]):
        return tensor.dim() - sum(item is not None for item in items[position:])
    return sum(item is not None for item in items[:position])


def _rows(item: int | slice, size: int) -> Tensor:
    if not isinstance(item, slice) and not -size <= item < size:
        raise IndexError(f"index {item} is out of bounds for a dimension with size {size}")
    rows = range(size)[item if isinstance(item, slice) else slice(item, item + 1 or None)]
    return torch.tensor(rows, dtype=torch.int64, device="cpu")
