"""Make a box that keeps changing, as in CutMix or Cutout, an input of the program: a mask, whose shape is fixed."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from sparkgap.replay.capture.dynamo import example, unknowns
from sparkgap.replay.pieces import facts
from sparkgap.replay.pieces.facts import Facts

_ALL = slice(None)


def take_as_inputs(graph: fx.Graph, device: torch.device) -> None:
    """For `x[box] = y[box]` and `x[box] = 0`."""
    for node in list(graph.find_nodes(op="call_function", target=operator.setitem)):
        subject, index, value = node.args
        tensor = example(subject) if isinstance(subject, fx.Node) else None
        if not isinstance(tensor, Tensor) or tensor.device.type != device.type or unknowns.symbols_in(tensor.shape):
            continue
        box = _box(index, tensor.dim())
        source = _source(value, node, tensor) if isinstance(value, fx.Node) else value
        if box is None or not isinstance(source, fx.Node | int | float):
            continue
        shape = [1 if item == _ALL else size for item, size in zip(box, tensor.shape, strict=True)]
        with graph.inserting_before(node):
            mask = facts.give(graph.call_function(_mask, (box, shape)), Facts("host", "host"))
            result = graph.call_function(_paste, (subject, mask, source))
        result.meta = dict(node.meta)
        facts.give(result, Facts(holds="other"))
        graph.erase_node(node)
        if isinstance(value, fx.Node):
            graph.erase_node(value)


def _box(index: Any, rank: int) -> tuple[slice, ...] | None:
    """A slice for each dimension, if the index consists of such, and one of them moves."""
    items = list(index) if isinstance(index, tuple) else [index]
    bounds: list[fx.Node] = []
    fx.map_arg(index, bounds.append)
    if not bounds or not all(isinstance(example(each), torch.SymInt) for each in bounds):
        return None
    if not all(isinstance(item, slice) or item is Ellipsis for item in items):
        return None
    position = items.index(Ellipsis) if Ellipsis in items else len(items)
    before, after = items[:position], items[position + 1 :]
    return (*before, *[_ALL] * (rank - len(before) - len(after)), *after)


def _source(value: fx.Node, assignment: fx.Node, tensor: Tensor) -> fx.Node | None:
    """The tensor like `tensor` of which `value` is the same box. The two are read together, as `value` is a view."""
    if value.target is not operator.getitem or len(value.users) > 1 or not isinstance(source := value.args[0], fx.Node):
        return None
    other, boxes = example(source), {str(fx.map_arg(each.args[1], example)) for each in (value, assignment)}
    is_alike = isinstance(other, Tensor) and not unknowns.symbols_in(other.shape) and other.shape == tensor.shape
    return (
        source
        if is_alike and (other.dtype, other.device) == (tensor.dtype, tensor.device) and len(boxes) == 1
        else None
    )


def _mask(box: tuple[slice, ...], shape: list[int]) -> Tensor:
    mask = torch.zeros(shape, dtype=torch.bool, device="cpu")
    mask[box] = True
    return mask


def _paste(tensor: Tensor, mask: Tensor, source: Tensor | float) -> None:
    if isinstance(source, Tensor):
        tensor.copy_(torch.where(mask, source, tensor))
    else:
        tensor.masked_fill_(mask, source)
