"""XLA has no sparse tensors. Without this, a user learns that from pages of the dispatcher's tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from sparkgap.core import torch_operators, torch_private
from sparkgap.core.torch_operators import Operator
from sparkgap.engines import host

_SPARSE_ARGUMENT = {"embedding": 4, "embedding_bag": 5, "embedding_bag.padding_idx": 5}


@contextmanager
def refusing_sparse_tensors(library: torch.library.Library, key: str) -> Iterator[None]:
    """`key` is the dispatcher's name for the device."""
    for name, position in _SPARSE_ARGUMENT.items():
        operator = torch_operators.named(name)
        kernel = partial(_look_up, operator, position, torch_private.kernel_in_force(name, f"Autograd{key}"))
        library.impl(operator, kernel, f"Autograd{key}", with_keyset=True, allow_override=True)
    with torch_operators.fallback(_refuse, (f"Sparse{key}", f"SparseCsr{key}"), also=["_to_copy"]):
        yield


def _look_up(operator: Operator, position: int, stock: Any, keys: Any, weight: Tensor, *args: Any) -> Any:
    if any(args[position - 1 : position]) and weight.requires_grad and torch.is_grad_enabled():
        problem = (
            "has sparse=True, but an XLA device has no sparse gradients. "
            "Pass sparse=False, and use Adam in place of SparseAdam."
        )
        raise NotImplementedError(host.refusal(operator, problem))
    return stock(keys, weight, *args)


def _refuse(operator: Operator, *_: Any, **__: Any) -> NoReturn:
    problem = "needs a sparse tensor, which an XLA device cannot hold. Call .to_dense() on the CPU first."
    raise NotImplementedError(host.refusal(operator, problem))
