"""Split Dynamo's graph into a host part, which runs at every step, and a device part, which is compiled."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from sparkgap.core.torch_private import storage_id
from sparkgap.core.trees import tensors_in
from sparkgap.engines.base import HostRoundTrip, ReplayEngine
from sparkgap.replay.capture import blocks, checkpoints, detours, dynamo, nodes, numbers, positions
from sparkgap.replay.capture.calls import Chosen
from sparkgap.replay.capture.dynamo import example, node_location
from sparkgap.replay.capture.selections.rewriting import require_fixed_shapes
from sparkgap.report.record import Unreplayable


class StepGraph:
    """One variant of a step.

    `bind` takes the arguments of Dynamo's graph and runs all that belongs to the host, such as arithmetic on Python
    numbers. It returns the inputs of the device part, a slot without data for each of its results, and the outputs
    for Dynamo, which are made of host values, inputs and those slots.
    """

    bind: Callable[..., tuple[list[Tensor], list[Tensor], list[Any]]]

    def __init__(self, module: fx.GraphModule, batch: Collection[int], engine: ReplayEngine) -> None:
        """`batch` holds the positions of the arguments that are part of the batch."""
        require_fixed_shapes(module, engine.device)
        positions.keep_scalars_on_device(module.graph, engine.device)
        detours.stay_on_device(module.graph, engine.device)
        _refuse_opaque(module)
        split = _Split(module, batch, engine)
        self.bind = fx.GraphModule(module, split.host).forward
        self._device = fx.GraphModule(module, split.device)
        self.can_be_cut = not any(
            checkpoints.changes_a_buffer(node) or dynamo.is_transformed(example(node)) for node in module.graph.nodes
        )
        self.requires_grad = split.input_requires_grad
        self.batch_inputs = split.batch_inputs
        self.statistics = split.statistics
        self.slot_requires_grad = split.slot_requires_grad

    def device_part(self) -> fx.GraphModule:
        return self._device

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Trace the device part, and return a value for each slot."""
        interpreter = _Interpreter(self._device)
        interpreter.extra_traceback = False
        return list(interpreter.run(*inputs))


class _Interpreter(fx.Interpreter):
    def run_node(self, n: fx.Node) -> Any:
        try:
            return super().run_node(n)
        except Exception as error:
            blocks.close(self.graph, {node.name: self.env.get(node) for node in self.graph.nodes if node < n})
            if isinstance(error, HostRoundTrip):
                raise needs_host(error, node_location(n)) from error
            raise


def needs_host(error: HostRoundTrip, location: str | None) -> Unreplayable:
    cause = str(error).partition("\n")[0]  # An inner graph adds its node.
    return Unreplayable(f"needs the host for {cause}", location, "Use an operation that the device implements.")


class _Split:
    """Builds the two graphs in one pass over Dynamo's."""

    def __init__(self, module: fx.GraphModule, batch: Collection[int], engine: ReplayEngine) -> None:
        self.host, self.device = fx.Graph(), fx.Graph()
        self.input_requires_grad: list[bool] = []
        self.batch_inputs: list[int] = []
        self.statistics: list[int] = []
        self.slot_requires_grad: list[bool] = []
        self._module = module
        self._engine = engine
        self._on_host: dict[fx.Node, Any] = {}
        self._on_device: dict[fx.Node, Any] = {}
        self._inputs: list[fx.Node] = []
        self._slots: dict[fx.Node, fx.Node] = {}
        self._first_holder: dict[int, fx.Node] = {}
        self._batch_storages: set[int] = set()
        self._visible_storages: set[int] = set()
        self._assigned = {node.args[0] for node in module.graph.nodes if node.target is nodes.assign_data}
        self._aliases: dict[fx.Node, fx.Node] = {}

        for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
            self._add_argument(node, position in batch)
        for node in module.graph.nodes:
            if isinstance(example(node), Tensor):
                self._first_holder.setdefault(id(example(node)), node)
            if node.op == "output":
                self._repeat_assignments()
                outputs = list(fx.map_arg(node.args[0], self._output))
                self.host.output((self._inputs, list(self._slots.values()), outputs))
                self.device.output([self._on_device[result] for result in self._slots])
                for alias in self._aliases.values():
                    if not alias.users:
                        self.host.erase_node(alias)
            elif node.op != "placeholder" and node.target is not Chosen:
                self._add_operation(node)

    def _add_argument(self, node: fx.Node, in_batch: bool) -> None:
        self._on_host[node] = self.host.placeholder(node.name)
        value = example(node)
        if not isinstance(value, Tensor):
            return
        _pin(value.shape, node)
        if not self._is_device(value):
            if value.requires_grad:
                raise Unreplayable(
                    "trains a tensor that lives on the host", _first_use(node), "Make it an nn.Parameter of the module."
                )
            return
        if in_batch:
            self.batch_inputs.append(len(self._inputs))
        elif _is_statistic(node):
            self.statistics.append(len(self._inputs))
        (self._batch_storages if in_batch else self._visible_storages).add(storage_id(value))
        if node in self._assigned:
            # The program reads the old memory. Both it and the host then give the new one to a tensor of their own.
            old = self._new_input(self.host.call_method("detach", (self._on_host[node],)), value)
            self._on_device[node] = _like(value, self.device.call_method("detach", (old,)))
        else:
            self._on_device[node] = self._new_input(self._on_host[node], value)

    def _repeat_assignments(self) -> None:
        """Have the host make each `tensor.data = value`, and between those the aliases that see one or the other."""
        for node in self._on_device if self._assigned else ():
            sources = node.all_input_nodes
            if node.target is nodes.assign_data:
                self.host.call_function(nodes.assign_data, (self._on_host[sources[0]], self._output(sources[-1])))
            elif dynamo.is_detach(node) and self._first_holder[id(example(sources[0]))] in self._assigned:
                self._aliases[node] = self.host.call_method("detach", (self._output(sources[0]),))

    def _add_operation(self, node: fx.Node) -> None:
        if node.op == "get_attr" and not isinstance(
            operator.attrgetter(str(node.target))(self._module), fx.GraphModule
        ):
            raise Unreplayable("uses a tensor that Dynamo treats as a constant", _first_use(node))
        value = example(node)
        tensors = tensors_in(value)
        from_device = any(source in self._on_device for source in node.all_input_nodes)
        if not from_device and not any(map(self._is_device, tensors)):
            if node.all_input_nodes or tensors or isinstance(value, numbers.SYMBOLS):
                if any(tensor.requires_grad for tensor in tensors):
                    raise Unreplayable("computes a gradient on the host", node_location(node))
                self._on_host[node] = self.host.node_copy(node, self._on_host.__getitem__)
                return
        elif isinstance(value, numbers.SYMBOLS):  # A size of a device tensor.
            self._on_host[node] = _pin(value, node)
            return
        elif not all(map(self._is_device, tensors)) or self._writes_to_host(node):
            raise Unreplayable(
                "copies a tensor to the host",
                node_location(node),
                "Keep it on the device, and copy it in a hook such as on_train_batch_end.",
            )
        self._add_device_operation(node)

    def _writes_to_host(self, node: fx.Node) -> bool:
        return node.target in (operator.setitem, "__setitem__") and node.args[0] not in self._on_device

    def _add_device_operation(self, node: fx.Node) -> None:
        lifts = numbers.takes_tensor_for_number(node)
        crossed = False

        def argument(source: fx.Node) -> Any:
            nonlocal crossed
            if source in self._on_device:
                return self._on_device[source]
            value = example(source)
            if isinstance(value, Tensor):
                convert: Callable[[Any], Tensor] = torch.clone  # The host part may change the tensor later on.
            elif isinstance(value, torch.SymInt | torch.SymFloat) and lifts:
                convert = numbers.as_tensor
            elif value is None or tensors_in(value):
                raise Unreplayable("passes host data to the device in a form that is not known", node_location(node))
            else:
                return _pin(value, node)
            crossed = True
            upload = self._new_input(self.host.call_function(convert, (self._on_host[source],)))
            return self.device.call_function(torch.clone, (upload,))

        if lifts and node.target in numbers.MAKES_TENSOR:
            result = argument(node.all_input_nodes[0])
        else:
            result = self.device.node_copy(node, argument)
            if lifts and any(isinstance(example(each), numbers.SYMBOLS) for each in node.all_input_nodes):
                numbers.adapt(result)
            if dynamo.is_checkpoint(node):
                checkpoints.refuse_dead(node)
                result.target = checkpoints.on(self._engine)
        if crossed and isinstance(value := example(node), Tensor) and not dynamo.shares_memory(node):
            # A 0-d tensor takes part in type promotion where a Python number does not.
            uncast = value if dynamo.is_transformed(value) else dynamo.stand_in(value)
            result = _like(value, self.device.call_method("to", (_like(uncast, result), value.dtype)))
        self._on_device[node] = result

    def _new_input(self, source: fx.Node, value: Tensor | None = None) -> fx.Node:
        """`value` is the stand-in, unless this is an upload."""
        self._inputs.append(source)
        self.input_requires_grad.append(value is not None and value.requires_grad)
        return _like(value, self.device.placeholder(f"input_{len(self._inputs)}"))

    def _output(self, node: fx.Node) -> Any:
        """The host graph's node for an output. Tensors that are one object or one memory in the step stay so."""
        value = example(node)
        if node in self._on_host:
            return self._on_host[node]
        if node.target is Chosen:
            return self.host.call_function(Chosen, fx.map_arg(node.args, self._output))
        if not isinstance(value, Tensor):
            raise Unreplayable(f"keeps a {type(value).__name__} that the device computed", node_location(node))
        holder = self._first_holder[id(value)]
        if holder is not node:
            return self._output(holder)
        if node in self._aliases:
            return self._aliases[node]
        if made_leaf := next((user for user in node.users if user.target == "requires_grad_"), None):
            raise Unreplayable("changes requires_grad of a tensor that outlives the step", node_location(made_leaf))
        if dynamo.is_detach(node):
            return self.host.call_method("detach", (self._output(node.all_input_nodes[0]),))
        if node not in self._slots:
            storage = storage_id(value)
            if storage in self._visible_storages and storage not in self._batch_storages:
                raise Unreplayable(
                    "keeps a view of another tensor that outlives the step",
                    node_location(node),
                    "Call .clone() on the view, unless it has to follow later changes.",
                )
            self._visible_storages.add(storage)
            self._slots[node] = self.host.call_function(_slot(self._engine, _pin(value.shape, node), value.dtype))
            self.slot_requires_grad.append(value.requires_grad)
        return self._slots[node]

    def _is_device(self, tensor: Tensor) -> bool:
        return tensor.device.type == self._engine.device.type


def _is_statistic(argument: fx.Node) -> bool:
    """Batch norm changes its buffers in place, where another module may put new tensors in theirs at each step."""
    is_count = argument.name.endswith("num_batches_tracked_")
    return any(
        user.target == "add_" if is_count else user.target is functional.batch_norm and argument in user.args[1:3]
        for user in argument.users
    )


def _like(value: Tensor | None, node: fx.Node) -> fx.Node:
    """If the device part runs in pieces, the stand-ins tell which of its results are one tensor or one memory."""
    dynamo.set_example(node, value)
    return node


def _slot(engine: ReplayEngine, shape: Sequence[int], dtype: torch.dtype) -> Callable[[], Tensor]:
    def slot() -> Tensor:
        return engine.placeholder(shape, dtype)

    return slot


def _pin(value: Any, node: fx.Node) -> Any:
    """Turn symbolic numbers into their present values, which makes Dynamo guard those values."""
    if isinstance(value, tuple | list):
        return tuple(_pin(item, node) for item in value)
    if not isinstance(value, numbers.SYMBOLS):
        return value
    if not value.node.has_hint():
        raise Unreplayable("uses a computed number where the program needs a constant", node_location(node))
    return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(value)](value)


def _first_use(node: fx.Node) -> str | None:
    return next((node_location(user) for user in node.users), None)


def _refuse_opaque(module: fx.GraphModule) -> None:
    for graph_module in module.modules():
        for node in graph_module.graph.nodes if isinstance(graph_module, fx.GraphModule) else ():
            if dynamo.is_opaque(node):
                name = getattr(node.target, "__name__", node.target)
                raise Unreplayable(f"calls {name}, whose Python code is hidden from Dynamo", node_location(node))
            # The update of a weight belongs to the same program, and would go to the old memory.
            is_weight = node.target is nodes.assign_data and dynamo.needs_gradient(node.all_input_nodes[:1])
            if is_weight or dynamo.gives_other_memory(node):
                raise Unreplayable("gives a tensor other memory", node_location(node), "Use .copy_() instead.")
