"""The sizes and numbers in Dynamo's graph that are symbols: those that change, and those that depend on data."""

import re
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from sparkgap.core.trees import leaves, tensors_in
from sparkgap.replay.capture.dynamo import example


def symbols_in(value: Any) -> set[Any]:
    """The unknowns in the symbolic numbers that a container holds."""
    numbers = [leaf for leaf in leaves(value) if isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool)]
    return {symbol for number in numbers for symbol in number.node.expr.free_symbols}


def has_shape_from_data(node: fx.Node) -> bool:
    """Whether this is the operation that finds such a shape, as indexing by a mask does."""
    return bool(node.meta.get("unbacked_bindings")) and bool(tensors_in(example(node)))


def depends_on_data(value: Any) -> bool:
    """Whether a size in this value, or a number that it holds, is unknown until the step runs."""
    sizes = leaves([leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves(value)])
    return any(free_unbacked_symbols(symbol) for symbol in symbols_in(sizes))


def multiple_of_count(number: Any) -> int | None:
    """The factor, if a number is a multiple of one size that depends on data."""
    if not isinstance(number, torch.SymInt) or not depends_on_data(number):
        return None
    factor, rest = number.node.expr.as_coeff_Mul()
    return int(factor) if rest.is_Symbol else None


def most_elements(tensor: Tensor) -> float:
    """A selection has at most those of the tensor that it is taken from."""
    count: Any = tensor.numel()
    return count if isinstance(count, int) else float(count.node.shape_env.bound_sympy(count.node.expr).upper)


def is_about_sizes(node: fx.Node) -> bool:
    """Whether a node computes a size, or checks one. Dynamo adds such checks for a size that depends on data."""
    checks = (torch.ops.aten._assert_scalar.default, torch._check_is_size)
    return node.target in checks or isinstance(example(node), torch.SymInt | torch.SymFloat | torch.SymBool)


def guesses_shapes(module: fx.GraphModule) -> bool:
    """Whether Dynamo has assumed anything of a shape that depends on data, such as that no size is 1."""
    sources = list(filter(has_shape_from_data, module.graph.nodes))
    if not sources:
        return False
    known = tensors_in(example(sources[0]))[0].fake_mode.shape_env  # type: ignore[attr-defined]
    claims = [claim.expr for claims in known.deferred_runtime_asserts.values() for claim in claims]
    if any(map(known.is_unbacked_symint, known.replacements)) or not all(map(_is_no_news, claims)):
        return True
    # Only `squeeze` lets a size decide how many dimensions there are.
    squeezes = [node for node in module.graph.nodes if "squeeze" in re.split(r"[\W_]", str(node.target))]
    unsure = [node for node in squeezes if not _drops_one_dimension(node)]
    return any(map(known.is_unbacked_symint, symbols_in([example(node).shape for node in unsure])))


def _drops_one_dimension(squeeze: fx.Node) -> bool:
    names_one = (
        any(type(each) is int for each in (*squeeze.args[1:2], *squeeze.kwargs.values())) and len(squeeze.args) < 3
    )
    return names_one and example(squeeze).dim() < example(squeeze.all_input_nodes[0]).dim()


def _is_no_news(claim: Any) -> bool:
    return bool(re.fullmatch(r"u\d+ >= 0|0 <= u\d+", str(claim)))
