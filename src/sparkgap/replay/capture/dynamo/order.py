"""Refuse a step that could tell that its backward pass and its update come after all of its other device work."""

from itertools import chain

import torch
from torch import Tensor, fx

from sparkgap.core.torch_private import storage_id, version
from sparkgap.core.trees import leaves
from sparkgap.replay.capture.dynamo import example, is_detach, is_in_place, needs_gradient, node_location, plain_tensors
from sparkgap.replay.capture.nodes import assign_data
from sparkgap.report.record import Unreplayable


class Order:
    def __init__(self) -> None:
        self._before_backward: set[fx.Node] | None = None
        self._before_update: set[fx.Node] | None = None
        self._versions: dict[int, tuple[Tensor, int]] = {}
        """Each tensor at the backward pass, by `id`."""
        self._used: set[int] = set()
        """The memory that the backward pass may read."""

    def note_backward(self, graph: fx.Graph) -> None:
        if self._before_backward is not None:
            self._used.clear()  # A second pass is refused for its own sake.
            return
        self._before_backward = set(graph.nodes)
        self._versions = {id(each): (each, version(each)) for each in plain_tensors(*graph.nodes)}
        for node in graph.nodes:
            if needs_gradient(around := [node, *node.all_input_nodes]):
                self._used.update(map(storage_id, plain_tensors(*around)))

    def note_update(self, graph: fx.Graph) -> None:
        if self._before_update is None:
            self._before_update = set(graph.nodes)

    def check(self, graph: fx.Graph) -> None:
        if self._before_update is not None:
            _refuse_reading_weights(graph, self._before_update)
        if self._before_backward is not None:
            later = [node for node in graph.nodes if node not in self._before_backward and node.op != "output"]
            # A change shows in a tensor's count at each of its uses, so those nodes that say what they do come first.
            if culprit := next(chain(filter(self._says_it_changes, later), filter(self._has_changed, later)), None):
                raise Unreplayable(
                    "changes a tensor in place that the backward pass has used",
                    node_location(culprit),
                    "Make a new tensor, as `loss = loss * 2` does.",
                )

    def _says_it_changes(self, node: fx.Node) -> bool:
        """Not all of these raise the count of a fake tensor."""
        writes = node.target is assign_data or is_in_place(node)
        changed = plain_tensors(*(each for each in leaves(node.args[:1]) if writes and isinstance(each, fx.Node)))
        return any(storage_id(tensor) in self._used for tensor in changed)

    def _has_changed(self, node: fx.Node) -> bool:
        for source in (node, *node.all_input_nodes):
            # A view shares the count of its base, but `.data` starts one of its own.
            is_data = is_detach(source) and source.target not in ("detach", torch.detach)
            for tensor in plain_tensors(source):
                _, before = self._versions.get(id(tensor), (None, 0 if is_data else version(tensor)))
                if version(tensor) != before and storage_id(tensor) in self._used:
                    return True
        return False


def _refuse_reading_weights(graph: fx.Graph, before_update: set[fx.Node]) -> None:
    values = map(example, graph.find_nodes(op="placeholder"))
    weights = {storage_id(v) for v in values if isinstance(v, torch.nn.Parameter) or getattr(v, "requires_grad", False)}
    for node in graph.nodes:
        values = map(example, () if node in before_update or node.op == "output" else node.all_input_nodes)
        if any(isinstance(value, Tensor) and storage_id(value) in weights for value in values):
            raise Unreplayable(
                "uses a weight after an optimizer's step", node_location(node), "Move that out of the step function."
            )
