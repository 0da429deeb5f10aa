"""Run a graph in pieces. An operation that cannot be part of a program is found by trying, and runs between two."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch.nn import Module

from sparkgap.core.trees import tensors_in
from sparkgap.engines.base import DeviceLost, HostRoundTrip
from sparkgap.replay.capture import checkpoints, dynamo, positions
from sparkgap.replay.capture.dynamo import reasons, unknowns
from sparkgap.replay.capture.graph import needs_host
from sparkgap.replay.capture.selections.rewriting import fix_shapes
from sparkgap.replay.pieces import boxes, cutting, facts, offsets, on_host
from sparkgap.replay.pieces.piece import Piece, Shop, TooManyShapes
from sparkgap.report.record import Unreplayable


def in_pieces(module: fx.GraphModule, shop: Shop) -> Callable[..., Any]:
    """A function that does what the graph does. Its nodes must have Dynamo's stand-ins. Raises Unreplayable."""
    for node in filter(dynamo.is_checkpoint, module.graph.nodes):
        checkpoints.refuse_dead(node)
        if checkpoints.changes_a_buffer(node):  # A piece's backward pass changes nothing.
            raise Unreplayable("checkpoints a region that changes a buffer", dynamo.node_location(node))
    fix_shapes(module, shop.engine.device)
    positions.keep_scalars_on_device(module.graph, shop.engine.device)
    boxes.take_as_inputs(module.graph, shop.engine.device)
    offsets.take_as_inputs(module.graph, shop.engine.device)
    facts.annotate(module.graph, shop.engine.device)
    for node in list(filter(unknowns.has_shape_from_data, module.graph.nodes)):
        if tensors_in(dynamo.example(node))[0].device.type == shop.engine.device.type:
            reason, remedy = reasons.SHAPE_FROM_DATA
            _set_apart(node, Unreplayable(reason, remedy=remedy), shop)
    for node in () if shop.engine.pieces_take_complex else list(filter(_has_complex, module.graph.nodes)):
        starts = not any(each.is_complex() for each in tensors_in(list(map(dynamo.example, node.all_input_nodes))))
        _set_apart(node, Unreplayable("computes with complex tensors") if starts else None, shop)
    return _cut(module.graph, module, shop)


def _has_complex(node: fx.Node) -> bool:
    values = [dynamo.example(each) for each in (node, *node.all_input_nodes)]
    return node.op != "output" and facts.of(node).place == "device" and any(t.is_complex() for t in tensors_in(values))


def _set_apart(node: fx.Node, cause: Unreplayable | None, shop: Shop) -> None:
    """Have an operation run between two pieces. With a cause, that counts as a break."""
    facts.give(node, facts.of(node)._replace(place="between", is_view=False, same_as=None))
    if cause and (stack := dynamo.node_stack(node)):
        cut = shop.found(stack, cause)

        def passed() -> None:
            shop.passed(cut)

        with node.graph.inserting_before(node):
            facts.give(node.graph.call_function(passed), facts.Facts("between", "other"))


def _cut(graph: fx.Graph, root: Module, shop: Shop) -> Callable[..., Any]:
    return cutting.cut(graph, root, lambda run: _Run(run, shop))


class _Stuck(Unreplayable):
    def __init__(self, node: fx.Node) -> None:
        super().__init__("has an operation that cannot be compiled", dynamo.node_location(node))
        self.node = node


class _Run:
    """Consecutive operations on the device."""

    def __init__(self, graph: fx.Graph, shop: Shop) -> None:
        self._shop = shop
        self._module = fx.GraphModule(Module(), graph)
        self._piece = Piece(self._rehearsed, shop, rereads=any(map(dynamo.has_subgraphs, graph.nodes)))
        self._parts: Callable[..., Any] | None = None
        self._elements = 0
        """The most that it has computed in one call."""
        lines = list(filter(None, map(dynamo.node_location, graph.nodes)))
        self._location = lines[0] if lines else None

    def __call__(self, *args: Any) -> Sequence[Any]:
        if self._parts:
            return self._parts(*args)
        self._shop.start_piece(self._location)
        suits_host = False
        try:
            return self._piece(*args)
        except _Stuck as stuck:
            cause = stuck.__cause__
            _set_apart(stuck.node, needs_host(cause, None) if isinstance(cause, HostRoundTrip) else None, self._shop)
            self._parts = _cut(self._module.graph, self._module, self._shop)
        except Unreplayable as cause:
            suits_host = isinstance(cause, TooManyShapes) and self._suits_host(args)
            (self._shop.note_on_host if suits_host else self._shop.note_traced)(cause)
        if suits_host:
            return on_host.compute(self._module, self._shop.engine, args)
        return (self._parts or self._module.forward)(*args)

    def _rehearsed(self, *args: Any) -> Sequence[Any]:
        interpreter = _Interpreter(self._module, self._shop.engine, args)
        interpreter.extra_traceback = False
        results = interpreter.run(*args)
        self._elements = max(self._elements, interpreter.elements)
        return results

    def _suits_host(self, args: Sequence[Any]) -> bool:
        """An engine that is not lazy runs any shape without a compile."""
        is_small = max(self._elements, _count(args)) <= on_host.MAX_ELEMENTS
        return is_small and self._shop.engine.is_lazy and self._piece.is_pure and not self._piece.rereads


def _count(values: Any) -> int:
    return sum(tensor.numel() for tensor in tensors_in(values))


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, engine: Any, args: Sequence[Any]) -> None:
        super().__init__(module)
        self._engine = engine
        self._without_history = [tensor for tensor in tensors_in(args) if not tensor.requires_grad]
        self.elements = 0

    def run_node(self, n: fx.Node) -> Any:
        try:
            if dynamo.is_checkpoint(n):
                args, options = self.fetch_args_kwargs_from_env(n)
                return checkpoints.on(self._engine)(*args, **options)
            result = super().run_node(n)
        except DeviceLost:
            raise
        except Exception as error:  # Running the operation as it stands shows whether this is the user's own error.
            raise _Stuck(n) from error
        if any(tensor.requires_grad for tensor in self._without_history):
            raise _Stuck(n)  # As in `out[i] = f(x)`. A piece can give a history only to its results.
        self.elements += _count(result) if n.op.startswith("call") else 0
        return result
