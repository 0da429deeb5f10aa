"""Find the lazy tensors that Python holds. A lazy runtime computes all that are alive, but cannot list them."""

import gc
import weakref
from collections.abc import Iterable
from itertools import chain, compress
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from sparkgap.core import torch_private

_known: dict[int, weakref.ref[Tensor]] = {}
_collections = -1
"""How often the garbage collector had moved objects to its oldest generation at the end of the last search."""


def note(tensors: Iterable[Tensor]) -> None:
    """Follow tensors that a search could miss, as `gc.freeze` hides objects. A parameter may turn lazy later on."""
    _known.update({id(t): weakref.ref(t) for t in tensors if torch_private.is_lazy(t) or isinstance(t, Parameter)})


def tensors() -> list[Tensor]:
    """All of them, with their gradients and the bases of their views, in no order."""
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
    # It is one call in C, since another thread fails if it runs while the objects are held and finds its new tuple
    # shared. `isinstance` would run Python for proxies. The list holds its own iterators, so it is emptied at the end.
    held: list[Any] = []
    fill: Iterable[Any] = filter(None, map(held.extend, map(gc.get_objects, generations)))
    found = compress(held, map(Tensor.__subclasscheck__, map(type, held)))
    return list(chain(fill, found, filter(None, map(list.clear, [held]))))
