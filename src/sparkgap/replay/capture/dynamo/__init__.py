"""TorchDynamo's private names live in this package, and tests/contracts pins them. Here: what its nodes say."""

import operator
import re
from collections.abc import Iterable, Sequence
from random import Random
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch.nn import functional

from sparkgap.core import locations
from sparkgap.core.torch_private import storage_id, version
from sparkgap.core.trees import tensors_in
from sparkgap.replay.capture.effects import GROWING
from sparkgap.replay.capture.nodes import assign_data

EXAMPLE = "example_value"
IS_OLD = torch.__version__ < "2.11"
"""Its builder of guards has other signatures."""
_IN_PLACE = re.compile(r"(?!(and|or|not|is)_$)\w*[^_]_(\.\w+)?|i(add|sub|mul|truediv)|setitem")


def is_checkpoint(node: fx.Node) -> bool:
    return node.target is torch.ops.higher_order.tag_activation_checkpoint


def example(node: fx.Node) -> Any:
    """A node's value at trace time: fake tensors and symbolic numbers."""
    return node.meta.get(EXAMPLE)


def set_example(node: fx.Node, value: Any) -> None:
    """For a node whose shapes do not depend on data, or no longer do."""
    node.meta[EXAMPLE] = value
    node.meta.pop("unbacked_bindings", None)


def stand_in(like: Any, shape: Sequence[int] | None = None, device: Any = None, needs_grad: bool = False) -> Tensor:
    """A fake tensor with memory of its own. It needs a gradient also if `like` does."""
    with like.fake_mode:
        tensor = torch.empty(like.shape if shape is None else shape, dtype=like.dtype, device=device or like.device)
    return tensor.requires_grad_(needs_grad or like.requires_grad)


def needs_gradient(nodes: Iterable[fx.Node]) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(list(map(example, nodes))))


def is_transformed(value: Any) -> bool:
    """Whether this is a tensor within one of torch.func's transforms, which has no memory of its own."""
    return isinstance(value, Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(value)


def plain_tensors(*nodes: fx.Node) -> list[Tensor]:
    return [tensor for tensor in tensors_in(list(map(example, nodes))) if not is_transformed(tensor)]


def shares_memory(node: fx.Node) -> bool:
    """Whether a result lies in the memory of an operand."""
    memory = set(map(storage_id, plain_tensors(node)))
    return not memory.isdisjoint(map(storage_id, plain_tensors(*node.all_input_nodes)))


def count_writes(sources: list[fx.Node]) -> int:
    """Rises with each change in place of one of these. `.data` keeps a count of its own, so all aliases are asked."""
    graph, memory = sources[0].graph, set(map(storage_id, plain_tensors(*sources)))
    aliases = [tensor for tensor in plain_tensors(*graph.nodes) if storage_id(tensor) in memory]
    assigned = [node.args[0] for node in graph.find_nodes(op="call_function", target=assign_data)]
    # Under torch 2.9, an assignment of items leaves a fake tensor's count as it is.
    filled = [node.all_input_nodes[0] for node in graph.nodes if node.target is operator.setitem]
    items = sum(storage_id(tensor) in memory for tensor in plain_tensors(*filled))
    return sum(map(version, aliases)) + sum(each in sources for each in assigned) + items


def name_of(node: fx.Node) -> str:
    """That of the tensor method, operator or function of torch that a node calls, or else an empty one."""
    if node.op == "call_method":
        return re.sub(r"^__(\w+)__$", r"\1", str(node.target))
    name = getattr(node.target, "__name__", "").removeprefix("linalg_").replace("log_sigmoid", "logsigmoid")
    homes = (torch, functional, operator, torch.linalg)
    return name if any(getattr(home, name, None) is node.target for home in homes) else ""


def subscripts_of(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)


def is_pointwise(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None)
    is_operator = isinstance(packet, torch._ops.OpOverloadPacket)
    return is_operator and any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())


def object_of(variable: Any) -> Any:
    """The Python object or function that one of Dynamo's variables stands for, if any. Dynamo then guards it."""
    fields = vars(variable.realize())
    return fields.get("value", fields.get("fn", getattr(type(variable.realize()), "_fn", None)))


def is_unseen_list(variable: Any) -> bool:
    """A look at a list guards its length, which keeps changing if the step appends to it."""
    return not variable.is_realized() and variable.peek_type() in GROWING


def guard_type(variable: Any) -> None:
    install_guard(variable.source.make_guard(GuardBuilder.TYPE_MATCH))


def is_pythons_draw(function: Any) -> bool:
    return isinstance(getattr(function, "__self__", None), Random)


def node_stack(node: fx.Node) -> list[locations.Frame]:
    return [
        (file, int(line)) for file, line in re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
    ]


def node_location(node: fx.Node) -> str | None:
    return locations.innermost(node_stack(node))


def gives_other_memory(node: fx.Node) -> bool:
    """torch 2.14 writes `tensor.data = other` with an operator of its own."""
    return node.target in ("set_", torch.Tensor.set_, "resize_") or "aten.shallow_copy_data_" in str(node.target)


def is_in_place(node: fx.Node) -> bool:
    """Whether its name says that a call changes its first operand."""
    name = getattr(node.target, "__name__", str(node.target))
    return node.op.startswith("call") and bool(node.all_input_nodes) and bool(_IN_PLACE.fullmatch(name))


def is_detach(node: fx.Node) -> bool:
    return node.target in ("detach", torch.detach, torch._C._autograd._get_data_attr)  # type: ignore[attr-defined]


def is_opaque(node: fx.Node) -> bool:
    """Whether a node may run Python that Dynamo has not read, and so does not guard."""
    if node.op != "call_function":
        return node.op == "call_module"
    target: Any = node.target
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(target).split(".")[0] not in ("aten", "prims")
    if "trampoline" in getattr(target, "__name__", ""):
        return True
    package = (getattr(target, "__module__", None) or "torch").split(".")[0]
    return package not in ("torch", "operator", "_operator", "math", "builtins", "einops", "sparkgap")


def has_subgraphs(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def hides_python(node: fx.Node) -> bool:
    """`is_opaque`, for a node and the graphs that it calls."""
    root: Any = node.graph.owning_module
    called = [getattr(root, str(each.target), None) for each in node.all_input_nodes if each.op == "get_attr"]
    graphs = [module.graph for module in called if isinstance(module, fx.GraphModule)]
    return is_opaque(node) or any(hides_python(inner) for graph in graphs for inner in graph.nodes)
