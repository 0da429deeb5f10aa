"""Turn boolean masks that are the same at every step into indices, so that what they select has a fixed shape."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from sparkgap.core.torch_private import storage_id
from sparkgap.core.trees import tensors_in

Example = Callable[[fx.Node], Any]
"""Gives a node's value at trace time."""

_LIKE_THE_FIRST = {
    *(torch.zeros_like, torch.ones_like, torch.full_like, torch.empty_like),
    *("new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"),
}
_LIKE_THE_SECOND = {"to", "type_as", "expand_as", "view_as", "reshape_as"}


def as_indices(indexed: Tensor, subscripts: tuple[Any, ...], example: Example) -> dict[int, tuple[Tensor, ...]]:
    """Map the position of each constant mask among `subscripts` to the host's indices that can take its place."""
    found = {}
    for position, subscript in enumerate(subscripts):
        value = example(subscript) if isinstance(subscript, fx.Node) else None
        if isinstance(value, Tensor) and value.dtype == torch.bool and value.dim():
            first = first_dimension(indexed, subscripts, position, example)
            # Indices would not raise for a mask of the wrong shape.
            fits = first is not None and indexed.shape[first : first + value.dim()] == value.shape
            if fits and (mask := evaluate(subscript, example)) is not None:
                found[position] = mask.nonzero().T.contiguous().unbind()
    return found


def first_dimension(indexed: Tensor, subscripts: tuple[Any, ...], position: int, example: Example) -> int | None:
    widths = []
    for subscript in subscripts:
        value = example(subscript) if isinstance(subscript, fx.Node) else subscript
        if isinstance(value, Tensor):
            widths.append(value.dim() if value.dtype in (torch.bool, torch.uint8) else 1)
        elif value is None or value is ... or type(value) in (int, slice):
            widths.append(int(value is not None and value is not ...))
        else:
            return None
    is_from_end = any(subscript is ... for subscript in subscripts[:position])
    return indexed.dim() - sum(widths[position:]) if is_from_end else sum(widths[:position])


def evaluate(mask: fx.Node, example: Example, is_wary: bool = False) -> Tensor | None:
    """Compute a node on the CPU, unless it depends on an input of the graph or on chance.

    With `is_wary`, any operation is taken to write to its operands, as batch norm does without saying so.
    """
    needed = _history(mask, example, is_wary)
    if needed is None:
        return None
    values: dict[fx.Node, Any] = {}

    def on_host(argument: Any) -> Any:
        if not isinstance(argument, fx.Node):
            return torch.device("cpu") if isinstance(argument, torch.device) else argument
        if argument in values:
            return values[argument]
        return torch.empty(example(argument).shape, dtype=example(argument).dtype, device="cpu")

    state = torch.get_rng_state()
    try:
        for node in filter(needed.__contains__, mask.graph.nodes):
            args: Any = fx.node.map_aggregate(node.args, on_host)
            kwargs = {name: "cpu" if name == "device" else on_host(value) for name, value in node.kwargs.items()}
            function = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
            values[node] = function(*args, **kwargs)
            if not all(tensor.is_cpu for tensor in tensors_in(values[node])):
                return None
        return values[mask] if torch.equal(state, torch.get_rng_state()) else None
    except Exception:  # The step then keeps its mask, and shows whether the error is its own.
        return None
    finally:
        torch.set_rng_state(state)


def _history(mask: fx.Node, example: Example, is_wary: bool) -> set[fx.Node] | None:
    """The nodes that a mask is made from, with all that may have written to one of them."""
    needed, waiting = set(), [mask]
    while waiting:
        node = waiting.pop()
        if node in needed:
            continue
        if node.op not in ("call_function", "call_method") or isinstance(example(node), torch.SymFloat):
            return None
        needed.add(node)
        waiting += _read_by(node)
        memory = set(map(storage_id, tensors_in(example(node))))
        for user in node.users:
            results = tensors_in(example(user))
            if user.target is operator.setitem:
                may_write = user.args[0] is node
            else:
                may_write = is_wary or not results or not memory.isdisjoint(map(storage_id, results))
            if may_write:
                waiting.append(user)
    return needed


def _read_by(node: fx.Node) -> list[fx.Node]:
    """Leaves out a tensor that only lends its shape, dtype or device."""
    lender = 0 if node.target in _LIKE_THE_FIRST else 1 if node.target in _LIKE_THE_SECOND else None
    sources: list[fx.Node] = []
    fx.map_arg(([arg for position, arg in enumerate(node.args) if position != lender], node.kwargs), sources.append)
    return sources
