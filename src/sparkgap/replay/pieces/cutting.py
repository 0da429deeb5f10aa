"""Cut a graph into runs of device work, and leave the rest in a function that calls those in turn.

To autograd a run is one operation whose results are new tensors. So a run ends before it would use a result whose
gradient Python can ask for, and the views that Python sees are taken outside it.
"""

import operator
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import fx

from sparkgap.replay.capture import blocks, nodes, numbers
from sparkgap.replay.pieces import facts
from sparkgap.replay.pieces.facts import Facts

_SHORTEST_STEADY_RUN = 8
"""Amid operations whose shapes change, fewer steady ones than this are not worth a launch of their own."""

Wrap = Callable[[fx.Graph], Callable[..., Sequence[Any]]]


def cut(graph: fx.Graph, root: torch.nn.Module, wrap: Wrap) -> Callable[..., Any]:
    """`wrap` turns the graph of a run into a function. The nodes must have their facts."""
    return blocks.closing(fx.GraphModule(root, _Cutter(graph, wrap).outer))


class _Cutter:
    def __init__(self, graph: fx.Graph, wrap: Wrap) -> None:
        self.outer = fx.Graph()
        self._wrap = wrap
        self._outside: dict[fx.Node, fx.Node] = {}
        self._done: set[fx.Node] = set()
        self._start_run()
        changing = _changing(graph)
        seen = {_holder(source) for node in graph.nodes if _is_python(node) for source in node.all_input_nodes}
        was_changing = False
        for node in graph.nodes:
            if any(assignment.args[0] in node.all_input_nodes for assignment in self._assignments):
                self._end_run()
            if node.target is nodes.assign_data and self._inside:
                self._assignments.append(node)
                continue
            place = "between" if node.op == "output" else facts.of(node).place
            sources = [source for source in node.all_input_nodes if source in self._inside]
            if place == "host" and sources and facts.of(node).holds != "host":
                place = "device"  # Arithmetic on a size that the run has read.
            elif place == "device" and not _unpacks(node):
                if (node in changing) != was_changing or any(_uses_gradient(node, each, seen) for each in sources):
                    self._end_run()
                was_changing = node in changing
            elif place == "between" or (place == "host" and sources):
                self._end_run()
            if place == "device" and not (_unpacks(node) and not sources):
                self._add_to_run(node)
            else:
                self._outside[node] = self.outer.node_copy(node, self._outside.__getitem__)
            self._done.add(node)

    def _start_run(self) -> None:
        self._run = fx.Graph()
        self._inside: dict[fx.Node, fx.Node] = {}
        self._taken: dict[fx.Node, fx.Node] = {}
        self._arguments: list[fx.Node] = []
        self._floats: dict[fx.Node, int] = {}
        self._assignments: list[fx.Node] = []
        """Each `tensor.data = value` waits for the end of the run, of which a model's worth would be as many."""

    def _add_to_run(self, node: fx.Node) -> None:
        known = facts.of(node)

        def operand(source: fx.Node) -> fx.Node:
            if source in self._inside:
                return self._inside[source]
            given = facts.of(source)
            if given.is_float and known.lifts:
                return self._run.call_function(torch.clone, (self._float(source),))
            if given.holds == "host" or (given.holds == "number" and known.lifts):
                # A host tensor may change before the run starts, and the run may change its copy on the device.
                copy = torch.clone if given.holds == "host" else numbers.as_tensor
                taken = self._take(self.outer.call_function(copy, (self._outside[source],)), Facts("host", "device"))
                return self._run.call_function(torch.clone, (taken,))
            if source not in self._taken:
                self._taken[source] = self._take(self._outside[source], Facts("host", given.holds, given.needs_grad))
            return self._taken[source]

        if known.lifts and node.target in numbers.MAKES_TENSOR:
            result = operand(node.all_input_nodes[0])
        else:
            result = self._run.node_copy(node, operand)
        if known.lifts:
            numbers.adapt(facts.give(result, known := known._replace(lifts=False)))
            if known.dtype:  # A 0-d tensor takes part in type promotion where a Python number does not.
                result = self._run.call_method("to", (result, known.dtype))
                facts.give(result, known._replace(same_as=None if known.same_as is None else 0))
        self._inside[node] = result

    def _float(self, source: fx.Node) -> fx.Node:
        """An optimizer has some for each weight, so they all travel in one vector."""
        if not self._floats:
            self._vector = self._take(source, Facts("host", "device"))
            self._vector_position = len(self._arguments) - 1
        position = self._floats.setdefault(self._outside[source], len(self._floats))
        return self._run.call_function(operator.getitem, (self._vector, position))

    def _take(self, argument: fx.Node, known: Facts) -> fx.Node:
        self._arguments.append(argument)
        placeholder = self._run.placeholder("operand")
        placeholder.target = placeholder.name  # Only the name is made unique, and the generated code uses both.
        return facts.give(placeholder, known)

    def _end_run(self) -> None:
        if not self._inside:
            return
        needed = {node for node in self._inside if not self._done.issuperset(node.users)}
        for node in reversed(self._inside):
            known = facts.of(node)
            if node in needed and known.same_as is not None:
                needed.add(node.all_input_nodes[known.same_as])
            elif node in needed and known.is_view:
                needed.update(node.all_input_nodes)
        results = [node for node in self._inside if node in needed and not _is_alias(node)]
        if not all(facts.of(node).is_view for node in self._inside):
            if self._floats:
                self._arguments[self._vector_position] = self.outer.call_function(numbers.as_vector, (*self._floats,))
            self._run.output([self._inside[node] for node in results])
            call = self.outer.call_function(_named(self._wrap(self._run)), tuple(self._arguments))
            for index, node in enumerate(results):
                self._outside[node] = self.outer.call_function(operator.getitem, (call, index))
        for node in self._inside:
            if node in needed and (position := facts.of(node).same_as) is not None:
                self._outside[node] = self._outside[node.all_input_nodes[position]]
            elif node in needed and facts.of(node).is_view:
                self._outside[node] = self.outer.node_copy(node, self._outside.__getitem__)
        for node in self._assignments:
            self._outside[node] = self.outer.node_copy(node, self._outside.__getitem__)
        self._start_run()


def _named(function: Callable[..., Any]) -> Callable[..., Any]:
    def piece(*args: Any) -> Any:
        return function(*args)

    return piece


def _is_alias(node: fx.Node) -> bool:
    return facts.of(node).is_view or facts.of(node).same_as is not None


def _is_python(node: fx.Node) -> bool:
    return node.op == "output" or facts.of(node).place == "between"


def _unpacks(node: fx.Node) -> bool:
    """Whether the node takes one of several results, and so belongs with the node that gives them."""
    return node.target is operator.getitem and facts.of(node.all_input_nodes[0]).is_several


def _holder(node: fx.Node) -> fx.Node:
    """The first node whose result is this very tensor."""
    while (position := facts.of(node).same_as) is not None:
        node = node.all_input_nodes[position]
    return node


def _uses_gradient(node: fx.Node, source: fx.Node, seen: set[fx.Node]) -> bool:
    if _holder(source) not in seen or not facts.of(source).needs_grad or _holder(node) is _holder(source):
        return False
    if node.target in (operator.setitem, "__setitem__"):
        return source is not node.args[0]
    return facts.of(node).needs_grad


def _changing(graph: fx.Graph) -> set[fx.Node]:
    work = [node for node in graph.nodes if node.op != "output" and facts.of(node).place == "device"]
    groups = [(flag, list(group)) for flag, group in groupby(work, lambda node: facts.of(node).is_changing)]
    is_mixed = len(groups) > 1
    return {node for flag, run in groups if flag or (is_mixed and len(run) < _SHORTEST_STEADY_RUN) for node in run}
