"""Find the selections in Dynamo's graph that can keep all their rows, and rewrite them."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from sparkgap.core.trees import map_tensors, tensors_in
from sparkgap.replay.capture import dynamo
from sparkgap.replay.capture.calls import Chosen
from sparkgap.replay.capture.dynamo import example, masking, unknowns
from sparkgap.replay.capture.selections import rows, rules
from sparkgap.replay.capture.selections.rules import Change, is_selected


def fix_shapes(module: fx.GraphModule, device: torch.device) -> None:
    """A selection stays as it is, with all that it meets, if any of its uses needs the true shape."""
    marked = [node for node in module.graph.nodes if masking.of(node)]
    if not marked or unknowns.guesses_shapes(module):
        return
    seen: set[fx.Node] = set()
    for node in marked:
        if node not in seen and (is_selected(node) or _can_assign(node, device)):
            seen.update(group := _group(node))
            if changes := _plan(group, device):
                _Rewriting(changes).run()


def require_fixed_shapes(module: fx.GraphModule, device: torch.device) -> None:
    """Raises Unreplayable if a shape still depends on data."""
    fix_shapes(module, device)
    if selection := next(filter(unknowns.has_shape_from_data, module.graph.nodes), None):
        raise masking.refusal(selection)


def _group(start: fx.Node) -> list[fx.Node]:
    """The selected nodes that are connected with this one, and their readers, in the graph's order."""
    found, waiting = set(), [start]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += filter(is_selected, node.all_input_nodes)
            waiting += node.users if is_selected(node) and not rules.is_handed_on(node) else ()
    return [node for node in start.graph.nodes if node in found]


def _plan(group: list[fx.Node], device: torch.device) -> dict[fx.Node, Change] | None:
    if len({mark.values for mark in map(masking.of, group) if mark}) > 1:
        return None
    is_on_device = all(tensor.device.type == device.type for tensor in tensors_in(list(map(example, group))))
    if not is_on_device or not all(map(rules.can_keep_rows, filter(is_selected, group))):
        return None
    changes = {}
    for node in group:
        reads_rows = any(map(is_selected, node.all_input_nodes))
        if masking.of(node):
            change = Change() if (not reads_rows if is_selected(node) else _can_assign(node, device)) else None
        else:
            change = rules.change_for(node) if reads_rows else None
        if change is None:
            return None
        changes[node] = change
    return changes


def _can_assign(node: fx.Node, device: torch.device) -> bool:
    mark = masking.of(node)
    given: Any = fx.map_arg(node.args, example)
    if not mark or node.target is not operator.setitem or given[0].device.type != device.type:
        return False
    tensor, mask = given[0], example(masking.mask_of(node))
    if unknowns.depends_on_data([tensor, mask]) or tensor.shape[mark.first : mark.first + mask.dim()] != mask.shape:
        return False
    index, dim, last = rules.place_of(node, mark)
    rank = tensor.dim() + index.count(None) - sum(type(each) is int for each in index) - (last - dim)
    return rules.fits_rows(given[2], tensor, dim, rank)


class _Rewriting:
    def __init__(self, changes: dict[fx.Node, Change]) -> None:
        self._changes = changes
        first = next(iter(changes))
        mask = masking.mask_of(first)
        self._count = example(mask).numel()
        place = example(first.all_input_nodes[0]).device
        flags = dynamo.stand_in(example(mask), [self._count], place)
        self._chosen = _insert(first, rows.flags, (mask, place), flags)
        self._dims = {node: rules.dim_of(example(node)) for node in changes if isinstance(example(node), Tensor)}

    def run(self) -> None:
        about_sizes = [node for node in self._changes if unknowns.is_about_sizes(node)]
        for node in filter(rules.is_handed_on, self._changes):
            (output,) = node.users
            output.replace_input_with(node, _insert(output, Chosen, (node, self._chosen, self._dims[node]), None))
        for node, change in self._changes.items():
            if mark := masking.of(node):
                self._index(node, mark)
            elif node not in about_sizes:
                self._apply(node, change)
            if node not in about_sizes:
                dynamo.set_example(node, map_tensors(example(node), self._with_all_rows))
        for node in reversed(about_sizes):
            if not node.users:
                node.graph.erase_node(node)

    def _index(self, node: fx.Node, mark: masking.Masking) -> None:
        masking.forget(node)
        if node.target not in (operator.getitem, operator.setitem):
            is_tuple = not isinstance(example(node), Tensor)
            node.op, node.target, node.args, node.kwargs = "call_function", rows.places, (node.args[0], is_tuple), {}
            return
        tensor, place = node.all_input_nodes[0], rules.place_of(node, mark)
        if node.target is operator.getitem:
            node.target, node.args = rows.select, (tensor, *place)
            return
        value: Any = node.args[2]
        like = dynamo.stand_in(example(tensor)[place[0]], needs_grad=dynamo.needs_gradient([tensor, value]))
        node.args = (tensor, place[0], _insert(node, rows.merged, (tensor, *place, self._chosen, value), like))

    def _apply(self, node: fx.Node, change: Change) -> None:
        for source in node.all_input_nodes:
            value, dim = example(source), self._dims.get(source)
            if dim is not None and change.fill is not None:
                new: Any = _insert(node, rows.filled, (source, self._chosen, dim, change.fill), dynamo.stand_in(value))
            elif change.gates and dynamo.needs_gradient([source]):
                new = _insert(node, rows.gated, (source, self._chosen), dynamo.stand_in(value))
            elif unknowns.is_about_sizes(source) and is_selected(source) and not change.call:
                new = _insert(node, torch.numel, (self._chosen,), self._count)
            else:
                continue
            node.replace_input_with(source, new)
        if change.call:
            node.op, (node.target, node.args, node.kwargs) = "call_function", change.call(self._chosen)

    def _with_all_rows(self, tensor: Tensor) -> Tensor:
        if not unknowns.depends_on_data(tensor):
            return tensor
        return dynamo.stand_in(
            tensor, [self._count if unknowns.depends_on_data(size) else size for size in tensor.shape]
        )


def _insert(before: fx.Node, function: Callable[..., Any], args: tuple[Any, ...], value: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, args)
    node.stack_trace = before.stack_trace
    dynamo.set_example(node, value)
    return node
