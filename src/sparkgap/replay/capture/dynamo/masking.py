"""Mark `x[mask]` and `x[mask] = value` while Dynamo traces, and tell which of them have the same mask."""

import operator
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, fx
from torch._dynamo import convert_frame, utils
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.output_graph import OutputGraph
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from sparkgap.core.torch_private import storage_id, version
from sparkgap.core.trees import leaves, tensors_in
from sparkgap.replay.capture import masks, nodes
from sparkgap.replay.capture.dynamo import example, name_of, node_location, reasons
from sparkgap.report.record import Unreplayable

_KEY = "sparkgap_masking"
_REPEATABLE = {
    *("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "invert", "logical_and", "logical_or", "logical_not"),
    *("isnan", "isinf", "isfinite", "abs", "any", "all", "sum", "bool", "to", "detach"),
    *("getitem", "view", "reshape", "flatten", "squeeze", "unsqueeze", "expand", "expand_as"),
}
"""What masks are made with. Each gives the same values for the same operands."""
_ASKING_IF_EMPTY = {"softmax", "log_softmax", "cross_entropy", "nll_loss"}
"""torch 2.9 asks that of their operands, although the answer changes no shape."""


class Masking(NamedTuple):
    """An index of one boolean mask and of constants."""

    values: int
    """Equal numbers stand for masks with equal values."""
    position: int
    """Of the mask among the subscripts."""
    first: int
    """The first dimension of the indexed tensor that the mask covers."""


def of(node: fx.Node) -> Masking | None:
    return node.meta.get(_KEY)


def forget(node: fx.Node) -> None:
    del node.meta[_KEY]


def subscripts_of(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)


@contextmanager
def marking() -> Iterator[None]:
    """A mask that is computed again is replaced by the first, so that Dynamo knows the two counts to be equal."""
    stock = OutputGraph.create_proxy
    known: list[tuple[fx.Proxy, int]] = []

    def number(mask: fx.Proxy) -> int:
        for index, (earlier, writes) in enumerate(known):
            if earlier.node is mask.node and writes == _writes([mask.node]):
                return index
            if _are_alike(earlier.node, mask.node) and not _writes(_history([earlier.node, mask.node])):
                return index
        known.append((mask, _writes([mask.node])))
        return len(known) - 1

    def create(graph: Any, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **options: Any) -> Any:
        if target in ("masked_select", torch.masked_select) and not kwargs and _have_one_shape(*args):
            kind, target = "call_function", operator.getitem
        is_index = target in (operator.getitem, operator.setitem) and graph.is_root_tracer()
        if not is_index or not (place := _place_of_mask(*args[:2])):
            return stock(graph, kind, target, args, kwargs, *rest, **options)
        subscripts = list(subscripts_of(args[1]))
        found = Masking(number(subscripts[place[0]]), *place)
        subscripts[found.position] = known[found.values][0]
        proxy = stock(graph, kind, target, (args[0], tuple(subscripts), *args[2:]), kwargs, *rest, **options)
        proxy.node.meta[_KEY] = found
        return proxy

    with mock.patch.object(OutputGraph, "create_proxy", create), _taking_for_not_empty():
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
        if is_marked := bool(of(proxy.node)) and proxy.node.target is operator.getitem:
            marked.append(proxy.node)
        return proxy

    try:
        with (
            mock.patch.object(OutputGraph, "create_proxy", create),
            mock.patch.object(ShapeEnv, "allow_dynamic_output_shape_ops", property(lambda _: is_marked)),
        ):
            yield
    except Exception as error:
        if marked and _may_be_about_a_count(error):
            raise refusal(marked[-1]) from None
        raise


def refusal(node: fx.Node) -> Unreplayable:
    reason, remedy = reasons.SHAPE_FROM_DATA
    return Unreplayable(reason, node_location(node), remedy)


def _may_be_about_a_count(error: Exception) -> bool:
    """Dynamo lets some errors of its own through unwrapped, such as a failed assertion."""
    if isinstance(error, TorchDynamoException):
        return bool(re.search(r"[\s(*]u\d+[\s),]", str(error).split("from user code")[0]))
    return any(
        frame.f_code.co_filename == convert_frame.__file__ for frame, _ in traceback.walk_tb(error.__traceback__)
    )


@contextmanager
def _taking_for_not_empty() -> Iterator[None]:
    stock_run, stock_evaluate = utils.run_node, ShapeEnv.evaluate_sym_node

    def evaluate(known: Any, question: Any, size_oblivious: bool = False, fallback_value: Any = None) -> Any:
        is_about_empty = re.fullmatch(r"Eq\((\w+\*)*u\d+, 0\)", str(question.expr))
        return stock_evaluate(known, question, size_oblivious, False if is_about_empty else fallback_value)

    def run(tracer: Any, node: fx.Node, *rest: Any) -> Any:
        asks = name_of(node) in _ASKING_IF_EMPTY
        with mock.patch.object(ShapeEnv, "evaluate_sym_node", evaluate) if asks else nullcontext():
            return stock_run(tracer, node, *rest)

    with mock.patch.object(utils, "run_node", run):
        yield


def _have_one_shape(*operands: Any) -> bool:
    tensor, mask = (example(each.node) for each in operands)
    return mask.dtype == torch.bool and mask.dim() > 0 and str(tensor.shape) == str(mask.shape)


def _place_of_mask(indexed: Any, index: Any) -> tuple[int, int] | None:
    subscripts = subscripts_of(index)
    proxies = [position for position, each in enumerate(subscripts) if isinstance(each, fx.Proxy)]
    if len(proxies) != 1 or not isinstance(indexed, fx.Proxy):
        return None
    tensor, mask = example(indexed.node), example(subscripts[proxies[0]].node)
    bounds = [(each.start, each.stop, each.step) for each in subscripts if isinstance(each, slice)]
    is_mask = isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.dim() > 0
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


def _writes(sources: list[fx.Node]) -> int:
    """Rises with each change in place of one of these. `.data` keeps a count of its own, so all aliases are asked."""
    graph, memory = sources[0].graph, set(map(storage_id, tensors_in(list(map(example, sources)))))
    aliases = [tensor for tensor in tensors_in(list(map(example, graph.nodes))) if storage_id(tensor) in memory]
    assigned = [node.args[0] for node in graph.find_nodes(op="call_function", target=nodes.assign_data)]
    return sum(map(version, aliases)) + sum(each in sources for each in assigned)
