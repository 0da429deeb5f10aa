"""Help Dynamo's fake tensors past questions about data, where the answer changes no shape, and past their errors."""

import operator
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._dynamo import utils
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn import functional as F

from sparkgap.replay.capture.dynamo import name_of, subscripts_of
from sparkgap.replay.capture.dynamo.unknowns import depends_on_data

_EXTREMES = {"max", "min", "amax", "amin"}
"""Of all elements. Dynamo would assume from there on that there are some."""
_ASKING_IF_EMPTY = {"softmax", "log_softmax", "cross_entropy", "nll_loss"}
"""torch 2.9 asks that of their operands."""


def position_of_scalar(subscripts: tuple[Any, ...]) -> int | None:
    """That of a 0-d integer tensor on a device, if all other subscripts are constants. torch would read it."""
    others = [position for position, each in enumerate(subscripts) if not _is_constant(each)]
    index = subscripts[others[0]] if len(others) == 1 else None
    is_scalar = isinstance(index, Tensor) and not index.dim() and not index.is_cpu
    return others[0] if is_scalar and getattr(index, "dtype", None) in (torch.int64, torch.int32) else None


@contextmanager
def answering_for_data() -> Iterator[None]:
    stock_run, stock_evaluate = utils.run_node, ShapeEnv.evaluate_sym_node

    def evaluate(known: Any, question: Any, size_oblivious: bool = False, fallback_value: Any = None) -> Any:
        is_about_empty = re.fullmatch(r"Eq\((\w+\*)*u\d+, 0\)", str(question.expr))
        return stock_evaluate(known, question, size_oblivious, False if is_about_empty else fallback_value)

    def run(tracer: Any, node: fx.Node, args: Any, kwargs: Any, *rest: Any) -> Any:
        if node.target in (operator.getitem, operator.setitem) and isinstance(args[0], Tensor):
            subscripts = subscripts_of(args[1])
            if (position := position_of_scalar(subscripts)) is not None:
                args = (args[0], (*subscripts[:position], 0, *subscripts[position + 1 :]), *args[2:])
        if name_of(node) in _EXTREMES and len(args) == 1 and not node.kwargs and depends_on_data(args[0]):
            return args[0].sum(dtype=args[0].dtype)
        if node.target in (F.dropout, torch.dropout) and args and _drops_nothing(*args[1:], **kwargs):
            return args[0]
        if node.target is F.ctc_loss and args and not args[0].is_cpu:
            return _like_ctc_loss(*args, **kwargs)
        asks = name_of(node) in _ASKING_IF_EMPTY
        with mock.patch.object(ShapeEnv, "evaluate_sym_node", evaluate) if asks else nullcontext():
            return stock_run(tracer, node, args, kwargs, *rest)

    with mock.patch.object(utils, "run_node", run):
        yield


def _drops_nothing(p: Any = 0.5, training: Any = True, inplace: Any = False, train: Any = True) -> bool:
    """Dropout then returns its very input. Until torch 2.14, the fake one returns a copy."""
    return type(p) in (int, float) and 0 <= p <= 1 and (p == 0 or training is False or train is False)


def _like_ctc_loss(log_probs: Tensor, *args: Any, reduction: str = "mean", **_: Any) -> Tensor:
    """Only the table that torch's kernel keeps for its backward pass has a shape that depends on the lengths."""
    each = log_probs.sum((0, -1), dtype=torch.promote_types(log_probs.dtype, torch.float32))
    return each if (args[4] if len(args) > 4 else reduction) == "none" else each.sum()


def _is_constant(subscript: Any) -> bool:
    if isinstance(subscript, slice):
        return all(map(_is_constant, (subscript.start, subscript.stop, subscript.step)))
    return subscript is None or subscript is ... or type(subscript) is int
