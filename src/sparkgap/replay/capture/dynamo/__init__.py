"""TorchDynamo's private names live in this package, and tests/contracts pins them. Here: what its nodes say."""

import re
from typing import Any

import torch
from torch import fx

from sparkgap.core import locations
from sparkgap.core.trees import leaves


def is_checkpoint(node: fx.Node) -> bool:
    return node.target is torch.ops.higher_order.tag_activation_checkpoint


def example(node: fx.Node) -> Any:
    """A node's value at trace time: fake tensors and symbolic numbers."""
    return node.meta.get("example_value")


def node_location(node: fx.Node) -> str | None:
    frames = re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
    return locations.innermost((file, int(line)) for file, line in frames)


def gives_other_memory(node: fx.Node) -> bool:
    """torch 2.14 writes `tensor.data = other` with an operator of its own."""
    return node.target in ("set_", torch.Tensor.set_, "resize_") or "aten.shallow_copy_data_" in str(node.target)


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


def symbols_in(value: Any) -> set[Any]:
    """The unknowns in the symbolic numbers that a container holds."""
    numbers = [leaf for leaf in leaves(value) if isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool)]
    return {symbol for number in numbers for symbol in number.node.expr.free_symbols}
