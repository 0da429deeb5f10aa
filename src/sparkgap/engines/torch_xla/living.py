"""Find the lazy tensors that Python holds. A lazy runtime computes all that are alive, but cannot list them."""

import gc
import weakref
from collections.abc import Iterable
from itertools import chain, compress
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from sparkgap.core import torch_private
from sparkgap.engines.torch_xla import other_threads

_known: dict[int, weakref.ref[Tensor]] = {}
_collections = -1
"""How often the garbage collector had moved objects to its oldest generation at the end of the last search."""


def note(tensors: Iterable[Tensor]) -> None:
    """Follow tensors that a search could miss, as `gc.freeze` hides objects. A parameter may turn lazy later on."""
    _known.update({id(t): weakref.ref(t) for t in tensors if torch_private.is_lazy(t) or isinstance(t, Parameter)})


def tensors() -> list[Tensor]:
    """All of them, with their gradients and the bases of their views, in no order."""
    other_threads.free_unused()
    _search()
    found = {}
    for key, reference in list(_known.items()):
        if (tensor := torch_private.revived(reference)) is None:
            del _known[key]
        elif torch_private.is_lazy(tensor):
            grad = tensor.grad if tensor.is_leaf else None
            for each in (tensor, grad, torch_private.view_base(tensor)):
                if each is not None:
                    found[id(each)] = each
    return list(found.values())


def _search() -> None:
    """Only new objects need a look, and those are in the collector's young generations unless it has moved them on."""
    global _collections
    note(_tensors_in([0, 1]))
    if _count_collections() != _collections:
        note(_tensors_in([None]))
    gc.collect(1)  # This restarts the count towards the collector's own next move, which would cost a full search.
    _collections = _count_collections()


def _count_collections() -> int:
    return sum(generation["collections"] for generation in gc.get_stats()[1:])


def _tensors_in(generations: list[int | None]) -> list[Tensor]:
    # It is one call in C, so that no other thread runs while all objects are held. One would fail on finding its new
    # tuple shared. Another, such as gloo's, may be waiting to free a host tensor, and would corrupt the heap.
    # `isinstance` would run Python for proxies. The lists hold their own iterators, so they are emptied at the end.
    held: list[Any] = []
    every: list[Tensor] = []
    fill: Iterable[Any] = chain(
        map(held.extend, map(gc.get_objects, generations)), map(every.extend, [_instances(Tensor, held)])
    )
    found = chain(compress(every, map(attrgetter("is_xla"), every)), _instances(Parameter, every))
    with torch_private.without_torch_functions():
        return list(chain(filter(None, fill), found, filter(None, map(list.clear, [held, every]))))


def _instances(kind: type, objects: list[Any]) -> Iterable[Any]:
    return compress(objects, map(kind.__subclasscheck__, map(type, objects)))
