"""Mark `x[mask]`, `x[mask] = value` and `mask.nonzero()` while Dynamo traces, and tell which have the same mask."""

import operator
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, fx
from torch._dynamo.output_graph import OutputGraph
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from sparkgap.core.trees import leaves
from sparkgap.replay.capture import masks
from sparkgap.replay.capture.dynamo import count_writes, example, name_of, node_location, reasons, subscripts_of
from sparkgap.report.record import Unreplayable

_KEY = "sparkgap_masking"
_REPEATABLE = {
    *("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "invert", "logical_and", "logical_or", "logical_not"),
    *("isnan", "isinf", "isfinite", "abs", "any", "all", "sum", "bool", "to", "detach"),
    *("getitem", "view", "reshape", "flatten", "squeeze", "unsqueeze", "expand", "expand_as"),
}
"""What masks are made with. Each gives the same values for the same operands."""
_FINDING = ("nonzero", torch.nonzero, torch.where)


class Masking(NamedTuple):
    """An index of one boolean mask and of constants, or a search of a mask."""

    values: int
    """Equal numbers stand for masks with equal values."""
    position: int = 0
    """Of the mask among the subscripts."""
    first: int = 0
    """The first dimension of the indexed tensor that the mask covers."""


def of(node: fx.Node) -> Masking | None:
    return node.meta.get(_KEY)


def mask_of(node: fx.Node) -> Any:
    return node.args[0] if node.target in _FINDING else subscripts_of(node.args[1])[node.meta[_KEY].position]


def forget(node: fx.Node) -> None:
    del node.meta[_KEY]


@contextmanager
def marking() -> Iterator[None]:
    """A mask that is computed again is replaced by the first, so that Dynamo knows the two counts to be equal."""
    stock = OutputGraph.create_proxy
    known: list[tuple[fx.Proxy, int]] = []

    def number(mask: fx.Proxy) -> int:
        for index, (earlier, writes) in enumerate(known):
            if earlier.node is mask.node and writes == count_writes([mask.node]):
                return index
            if _are_alike(earlier.node, mask.node) and not count_writes(_history([earlier.node, mask.node])):
                return index
        known.append((mask, count_writes([mask.node])))
        return len(known) - 1

    def create(graph: Any, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **options: Any) -> Any:
        if target in ("masked_select", torch.masked_select) and not kwargs and _have_one_shape(*args):
            kind, target = "call_function", operator.getitem
        is_index, found = target in (operator.getitem, operator.setitem), None
        if is_index and graph.is_root_tracer() and (place := _place_of_mask(*args[:2])):
            subscripts = list(subscripts_of(args[1]))
            found = Masking(number(subscripts[place[0]]), *place)
            subscripts[found.position] = known[found.values][0]
            args = (args[0], tuple(subscripts), *args[2:])
        elif target in _FINDING and graph.is_root_tracer() and len(args) == 1 and kwargs.keys() <= {"as_tuple"}:
            found = Masking(number(args[0])) if _is_mask(args[0]) else None
            args = (known[found.values][0],) if found else args
        proxy = stock(graph, kind, target, args, kwargs, *rest, **options)
        if found:
            proxy.node.meta[_KEY] = found
        return proxy

    with mock.patch.object(OutputGraph, "create_proxy", create):
        yield


@contextmanager
def following_selections() -> Iterator[None]:
    """Let a shape depend on data only where a marked index makes it. The compiler must refuse those that remain."""
    stock = OutputGraph.create_proxy
    marked: list[fx.Node] = []
    is_marked = False

    def create(*args: Any, **options: Any) -> Any:
        nonlocal is_marked
        proxy = stock(*args, **options)
        if is_marked := bool(of(proxy.node)) and proxy.node.target is not operator.setitem:
            marked.append(proxy.node)
        return proxy

    try:
        with (
            mock.patch.object(OutputGraph, "create_proxy", create),
            mock.patch.object(ShapeEnv, "allow_dynamic_output_shape_ops", property(lambda _: is_marked)),
        ):
            yield
    except Exception as error:
        if marked and re.search(r"[\s(*]u\d+[\s),]", str(error).split("from user code")[0]):  # It names a count.
            raise refusal(marked[-1]) from None
        raise


def refusal(node: fx.Node) -> Unreplayable:
    reason, remedy = reasons.SHAPE_FROM_DATA
    return Unreplayable(reason, node_location(node), remedy)


def _is_mask(proxy: fx.Proxy) -> bool:
    mask = example(proxy.node)
    return isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.dim() > 0


def _have_one_shape(tensor: fx.Proxy, mask: fx.Proxy) -> bool:
    return _is_mask(mask) and str(example(tensor.node).shape) == str(example(mask.node).shape)


def _place_of_mask(indexed: Any, index: Any) -> tuple[int, int] | None:
    subscripts = subscripts_of(index)
    proxies = [position for position, each in enumerate(subscripts) if isinstance(each, fx.Proxy)]
    if len(proxies) != 1 or not isinstance(indexed, fx.Proxy):
        return None
    tensor, is_mask = example(indexed.node), _is_mask(subscripts[proxies[0]])
    bounds = [(each.start, each.stop, each.step) for each in subscripts if isinstance(each, slice)]
    if not is_mask or not isinstance(tensor, Tensor) or any(isinstance(each, fx.Proxy) for each in leaves(bounds)):
        return None
    plain = tuple(each.node if isinstance(each, fx.Proxy) else each for each in subscripts)
    first = masks.first_dimension(tensor, plain, proxies[0], example)
    return None if first is None else (proxies[0], first)


def _are_alike(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, fx.Node):
        is_same_call = one.target == other.target and name_of(one) in _REPEATABLE and one.graph is other.graph
        return is_same_call and _are_alike(*((each.args, tuple(each.kwargs.items())) for each in (one, other)))
    if isinstance(one, tuple | list):
        return len(one) == len(other) and all(map(_are_alike, one, other))
    return bool(one == other)


def _history(waiting: list[fx.Node]) -> list[fx.Node]:
    found = set()
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.all_input_nodes if name_of(node) in _REPEATABLE else ()
    return list(found)
