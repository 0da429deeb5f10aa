"""What cutting needs to know about each node. It is read once from Dynamo's stand-ins, and stays with the node."""

import operator
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx

from sparkgap.core.trees import leaves, tensors_in
from sparkgap.replay.capture import dynamo, nodes, numbers
from sparkgap.replay.capture.dynamo import example, unknowns

_KEY = "sparkgap"
_ON_THE_TENSOR_ITSELF = ("requires_grad_", "detach_", "retain_grad", "register_hook", "backward", "as_strided_")
_RESHAPING = ("unsqueeze_", "squeeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "resize_as_")


class Facts(NamedTuple):
    place: Literal["host", "device", "between"] = "device"
    """Work on the host need not wait for a piece. Work in between ends one, and runs as it stands."""
    holds: Literal["device", "host", "number", "size", "other"] = "device"
    """The kind of result. A size is a number that follows from the shapes of tensors."""
    needs_grad: bool = False
    is_view: bool = False
    """Whether the result is another tensor on the memory of an operand."""
    same_as: int | None = None
    """The position among `all_input_nodes` of the operand that is also the result."""
    is_changing: bool = False
    """Whether it depends on a size or an integer that has had several values."""
    is_several: bool = False
    """Whether the result is a tuple or a list."""
    is_float: bool = False
    lifts: bool = False
    """Whether it takes its numbers as tensors."""
    dtype: torch.dtype | None = None


def of(node: fx.Node) -> Facts:
    return node.meta.get(_KEY) or Facts()


def give(node: fx.Node, facts: Facts) -> fx.Node:
    node.meta[_KEY] = facts
    return node


def annotate(graph: fx.Graph, device: torch.device) -> None:
    sizes = sizes_of(graph)
    for node in graph.nodes:
        if node.op != "output" and _KEY not in node.meta:
            value, known = example(node), _read(node, sizes, device)
            is_several, is_float = isinstance(value, tuple | list), isinstance(value, torch.SymFloat)
            give(node, known._replace(is_several=is_several, is_float=is_float, dtype=getattr(value, "dtype", None)))


def sizes_of(graph: fx.Graph) -> set[Any]:
    """The symbols in the shapes of a graph's arguments."""
    arguments = tensors_in([example(node) for node in graph.find_nodes(op="placeholder")])
    return unknowns.symbols_in([tensor.shape for tensor in arguments])


def is_number(value: Any, sizes: Collection[Any]) -> bool:
    return isinstance(value, numbers.SYMBOLS) and not unknowns.symbols_in(value).issubset(sizes)


def _read(node: fx.Node, sizes: set[Any], device: torch.device) -> Facts:
    value, sources = example(node), node.all_input_nodes
    tensors = tensors_in(value)
    needs_grad = any(tensor.requires_grad for tensor in tensors)
    holds: Any = "other"
    if tensors:
        holds = "device" if all(tensor.device.type == device.type for tensor in tensors) else "host"
    elif any(isinstance(leaf, numbers.SYMBOLS) for leaf in leaves(value)):
        holds = "number" if any(is_number(leaf, sizes) for leaf in leaves(value)) else "size"
    given = list(map(of, sources))
    from_device = any(each.holds == "device" for each in given)
    if node.op in ("placeholder", "get_attr"):
        return Facts("host", holds, needs_grad)
    if not from_device and holds != "device":
        # What has neither a tensor nor a number for its result changes a mode, as of autograd or autocast.
        is_work = holds != "other" or any(each.holds in ("host", "number", "size") for each in given)
        return Facts("host" if is_work and not dynamo.is_opaque(node) else "between", holds, needs_grad)
    changing = [example(source) for source in sources if of(source).holds == "number"]
    lifts = bool(changing) and numbers.takes_tensor_for_number(node)
    lifts = lifts and not any(isinstance(number, torch.SymBool) for number in changing)
    stays_apart = (
        holds in ("host", "number")
        or any(each.holds == "host" and each.needs_grad for each in given)
        or (node.target in (operator.setitem, "__setitem__") and given[0].holds != "device")
        or (not lifts and any(isinstance(number, torch.SymFloat) for number in changing))
        or node.target in (*_ON_THE_TENSOR_ITSELF, *_RESHAPING)
        or node.target is nodes.assign_data
        or (dynamo.is_detach(node) and needs_grad)  # It gets a history later, which no view of its operand has.
        or dynamo.gives_other_memory(node)
        or dynamo.hides_python(node)
    )
    if stays_apart:
        return Facts("between", holds, needs_grad)
    operands = [example(source) for source in sources]
    shapes = [tensor.shape for tensor in (*tensors, *tensors_in(operands))]
    is_changing = (bool(changing) and not lifts) or bool(unknowns.symbols_in(shapes))
    facts = Facts("device", holds, needs_grad, is_changing=is_changing, lifts=lifts)
    # A custom autograd function may return its operand, and yet has a backward pass of its own.
    if dynamo.has_subgraphs(node) or (node.target is operator.getitem and dynamo.has_subgraphs(sources[0])):
        return facts
    if tensors and any(value is operand for operand in operands):
        return facts._replace(same_as=next(index for index, operand in enumerate(operands) if value is operand))
    if node.target is operator.getitem and not isinstance(operands[0], Tensor):
        return facts._replace(is_view=given[0].is_view)
    shared = dynamo.shares_memory(node)
    if shared and ("out" in node.kwargs or dynamo.is_in_place(node)):  # It returns the operands that it has changed.
        return Facts("between", holds, needs_grad) if node.users else facts
    return facts._replace(is_view=shared or dynamo.is_detach(node))
