"""What an operation does with the rows of a selection, as far as its name and Dynamo's stand-ins tell."""

import inspect
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional as F

from sparkgap.core.torch_private import version
from sparkgap.core.trees import tensors_in
from sparkgap.replay.capture import dynamo, effects
from sparkgap.replay.capture.dynamo import example, masking, name_of, unknowns
from sparkgap.replay.capture.selections import rows

_ELEMENTWISE = {
    *("truediv", "floordiv", "mod", "and_", "or_", "xor", "invert", "iadd", "isub", "imul", "itruediv", "ipow"),
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool", "detach", "clone"),
    *("contiguous", "expand_as", "zeros_like", "ones_like", "full_like", "where", "masked_fill", "max", "min"),
    *("relu", "leaky_relu", "elu", "gelu", "silu", "softplus", "logsigmoid", "dropout", "isfinite", "isclose"),
}
"""Beside those that torch tags so."""
_WITHIN_ROWS = {
    *("sum", "mean", "amax", "amin", "argmax", "argmin", "any", "all", "prod", "std", "var", "logsumexp", "norm"),
    *("vector_norm", "cosine_similarity", "pairwise_distance", "linear", "matmul", "mm", "layer_norm", "one_hot"),
    *("unsqueeze", "squeeze", "transpose", "permute", "t", "cat", "stack", "chunk", "split", "unbind"),
}
"""Where one of these mixes rows, their count is no size of its result."""
_ALONG = {"softmax": (1, None), "log_softmax": (1, None), "normalize": (2, 1), "gather": (1, None)}
"""These mix along their argument `dim`, which has this position and default."""
_RESHAPING = {"view", "reshape", "flatten"}
_INDEXING = {"getitem", "index_select", "gather", "one_hot", "cross_entropy", "nll_loss"}
_NEUTRAL = {"sum": 0, "nansum": 0, "count_nonzero": 0, "any": 0, "all": 1, "prod": 1}
_ON_COUNTS: dict[Any, Any] = {
    operator.add: torch.add,
    operator.mul: torch.mul,
    torch.sym_max: torch.maximum,
    torch.sym_float: torch.clone,
}
_CLASS_LOSSES = (F.cross_entropy, F.nll_loss)
_PLAIN_LOSSES = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.kl_div, F.poisson_nll_loss)
_LOSSES: tuple[Any, ...] = (*_CLASS_LOSSES, *_PLAIN_LOSSES, F.binary_cross_entropy, F.binary_cross_entropy_with_logits)


class Change(NamedTuple):
    """How a node that reads a selection is to be rewritten."""

    fill: int | None = None
    """What it reads in the rows that were not chosen."""
    call: Callable[[fx.Node], tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]] | None = None
    """Gives the function and the arguments that replace its own, given the node of the flags."""
    gates: bool = False
    """Whether its other operands get no gradient if no row is chosen."""


def is_selected(node: fx.Node) -> bool:
    """Whether a node holds tensors with a size that depends on data, or such a size."""
    return unknowns.depends_on_data(example(node))


def is_handed_on(node: fx.Node) -> bool:
    """Whether a node is the copy of a selection that a call which is put off takes. Nothing else holds that."""
    is_copy = node.target == "clone" and [file for file, _ in dynamo.node_stack(node)[-1:]] == [effects.__file__]
    return is_copy and is_selected(node) and [user.op for user in node.users] == ["output"]


def dim_of(tensor: Tensor) -> int | None:
    """The one dimension that has a row for each chosen element, if the others have fixed sizes."""
    found = [dim for dim, size in enumerate(tensor.shape) if unknowns.depends_on_data(size)]
    return found[0] if len(found) == 1 and unknowns.multiple_of_count(tensor.shape[found[0]]) == 1 else None


def can_keep_rows(node: fx.Node) -> bool:
    """Of a selected node. Each reader gets a copy of it, so none may see what another has written."""
    tensors = tensors_in(example(node))
    readers = [user for user in node.users if not unknowns.is_about_sizes(user)]
    is_shared = len(readers) > 1 and any(map(version, tensors))
    return not is_shared and all(dim_of(each) is not None for each in tensors)


def change_for(node: fx.Node) -> Change | None:
    """For a node with a selected operand. None if it needs the true shape."""
    if unknowns.is_about_sizes(node):
        return Change()
    operands = [example(each) for each in node.all_input_nodes if is_selected(each)]
    if node.target is operator.getitem and isinstance(operands[0], tuple | list):
        return Change()
    if not (name := name_of(node)) or "out" in node.kwargs:
        return None
    tensors = tensors_in(operands)
    if len(tensors) < len(operands) and name not in _RESHAPING:
        return _division(node)
    if node.target in _LOSSES:
        return _loss(node)
    if name in ("index_add", "index_add_"):
        return Change(0) if _adds_rows(node) else None
    if len({each.dim() - _dim(each) for each in tensors}) != 1:  # One row would meet others.
        return None
    if not is_selected(node):
        return _reduction(node, name, tensors[0])
    is_elementwise = name in _ELEMENTWISE or dynamo.is_pointwise(name)
    if is_elementwise or _stays_within_rows(node, name, tensors[0]):
        return Change(int(name not in _INDEXING), gates=is_elementwise)
    return None


def fits_rows(value: Any, tensor: Tensor, dim: int, rank: int) -> bool:
    """Whether `value` can be assigned to a selection of `tensor` with `rank` dimensions, and rows along `dim`."""
    if not isinstance(value, Tensor) or (value.dtype, value.device) != (tensor.dtype, tensor.device):
        return False
    own = dim - rank + value.dim()
    if unknowns.depends_on_data(value):
        return own == dim_of(value) and own <= dim
    return 0 < value.dim() <= rank and (own < 0 or statically_known_true(value.shape[own] == 1))


def place_of(node: fx.Node, mark: masking.Masking) -> tuple[tuple[Any, ...], int, int]:
    """The last arguments of `rows.select`, for a marked index."""
    subscripts = dynamo.subscripts_of(node.args[1])
    before, rank = subscripts[: mark.position], example(subscripts[mark.position]).dim()
    dim = mark.first + before.count(None) - sum(type(each) is int for each in before)
    return (*before, *[slice(None)] * rank, *subscripts[mark.position + 1 :]), dim, dim + rank - 1


def _dim(tensor: Tensor) -> int:
    dim = dim_of(tensor)
    assert dim is not None
    return dim


def _stays_within_rows(node: fx.Node, name: str, operand: Tensor) -> bool:
    sources = node.all_input_nodes
    if name == "getitem":
        return len(sources) == 1 or not is_selected(sources[0])
    if name == "index_select":
        return not is_selected(sources[0])
    if name in _ALONG:
        position, default = _ALONG[name]
        dim = node.args[position] if len(node.args) > position else node.kwargs.get("dim", default)
        return type(dim) is int and dim % operand.dim() != _dim(operand) and all(map(is_selected, sources))
    if name in _RESHAPING:
        before, after = (math.prod(each.shape[: _dim(each)]) for each in (operand, example(node)))
        counts = [example(each) for each in sources[1:] if is_selected(each)]
        return statically_known_true(before == after) and all(unknowns.multiple_of_count(each) == 1 for each in counts)
    return name in _WITHIN_ROWS


def _division(node: fx.Node) -> Change | None:
    """By the number of rows or elements."""
    if node.target is not operator.truediv or not all(isinstance(each, fx.Node) for each in node.args):
        return None
    tensor = example(node.all_input_nodes[0])
    if not isinstance(tensor, Tensor) or tensor.is_complex() or is_selected(node):
        return None
    formula = _formula(node.args[1])
    return Change(call=lambda chosen: (rows.dividing(formula), (node.args[0], chosen), {})) if formula else None


def _formula(number: Any) -> rows.Formula | None:
    """A number as a function of the count."""
    if not isinstance(number, fx.Node):
        return lambda count: torch.full_like(count, number)
    if factor := unknowns.multiple_of_count(example(number)):
        return lambda count: count * factor
    function: Any = _ON_COUNTS.get(number.target)
    parts: list[Any] = list(map(_formula, number.args)) if function else [None]
    return (lambda count: function(*(part(count) for part in parts))) if all(parts) else None


def _adds_rows(node: fx.Node) -> bool:
    """As `total.index_add_(0, places, rows)` does."""
    if len(node.args) != 4 or node.kwargs or type(node.args[1]) is not int:
        return False
    given: Any = fx.map_arg(node.args, example)
    total, dim, places, source = given
    return not unknowns.depends_on_data(total) and dim_of(places) == 0 and dim_of(source) == dim % source.dim()


def _reduction(node: fx.Node, name: str, operand: Tensor) -> Change | None:
    if len(node.all_input_nodes) != 1 or not node.args or operand.is_complex():
        return None
    dim = _dim(operand)
    options: dict[str, Any] = dict(node.kwargs)
    if name in _NEUTRAL:
        return Change(_NEUTRAL[name])
    if name == "mean" and options.keys() <= {"dim", "keepdim"}:
        options = {"dims" if key == "dim" else key: value for key, value in options.items()}
        return Change(call=lambda chosen: (rows.mean, (node.args[0], chosen, dim, *node.args[1:]), options))
    if name in ("var", "std") and len(node.args) == 1 and options.keys() <= {"unbiased", "correction"}:
        correction = next((float(each) for each in options.values() if each is not None), 1.0)
        return Change(call=lambda chosen: (rows.spread, (node.args[0], chosen, dim, correction, name == "std"), {}))
    if len(node.args) > 1 or options:
        return None
    if name in ("max", "min", "amax", "amin") and operand.dtype != torch.bool:
        return Change(call=lambda chosen: (rows.extreme, (node.args[0], chosen, dim, name.endswith("max")), {}))
    return Change(0) if name == "norm" else None


def _loss(node: fx.Node) -> Change | None:
    loss: Any = node.target

    def arguments() -> dict[str, Any]:
        bound = inspect.signature(loss).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        return dict(bound.arguments)

    given = arguments()
    selected = [example(each) for each in node.all_input_nodes if is_selected(each)]
    is_legacy = given.get("size_average") is not None or given.get("reduce") is not None
    has_rows_first = all(dim_of(each) == 0 for each in selected)
    if is_legacy or not has_rows_first or not (is_selected(given["input"]) and is_selected(given["target"])):
        return None
    if loss in _CLASS_LOSSES:
        is_plain = example(given["input"]).dim() > 1 and not (given["weight"] and is_selected(given["weight"]))
    else:  # With weights, a plain loss has a mean of its own.
        is_plain = len({each.dim() for each in selected}) == 1 and not (loss in _PLAIN_LOSSES and given.get("weight"))
    if not is_plain or dynamo.needs_gradient(each for each in node.all_input_nodes if not is_selected(each)):
        return None
    fill = int(name_of(node) not in _INDEXING)
    if given["reduction"] == "none":
        return Change(fill)
    return Change(fill, lambda chosen: (rows.reduced(loss), (chosen, 0), arguments()))
