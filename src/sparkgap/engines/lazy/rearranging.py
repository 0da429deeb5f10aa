"""Notice that a tensor gets other memory, or shows other elements of it.

While none does, a step need not ask each weight and each view where it lies. torch_xla's could not even say.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparkgap.core import torch_private
from sparkgap.core.environment import shared

_OPERATORS = (
    *("t_", "transpose_", "as_strided_", "squeeze_", "squeeze_.dim", "squeeze_.dims", "unsqueeze_"),
    *("resize_", "resize_as_", "set_", "set_.source_Tensor", "set_.source_Storage"),
    *("set_.source_Storage_storage_offset", torch_private.BEFORE_ASSIGNING_DATA),
)
_counts: Counter[int] = Counter()
_total = 0


@contextmanager
def counting(library: torch.library.Library, key: str) -> Iterator[None]:
    """`key` is the device's key for autograd."""
    note()  # Nothing is counted between runs.
    for name in _OPERATORS:
        kernel = partial(_counted, torch_private.kernel_in_force(name, key))
        library.impl(name, kernel, key, with_keyset=True, allow_override=True)
    with _noting_swaps():
        yield


def total() -> int:
    """A number that rises with each such change of any tensor."""
    return _total


def count_of(tensor: Tensor) -> int:
    """For torch_xla. It need not start at zero, since the tensor may have the `id` of an earlier one."""
    return _counts.get(id(tensor), 0)


def note(*tensors: Tensor) -> None:
    global _total
    _total += 1
    _counts.update(map(id, tensors))


_noting_swaps = shared(lambda: torch_private.on_swap(note))


def _counted(kernel: Callable[..., Any], keys: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    note(tensor)
    return kernel(keys, tensor, *args, **kwargs)
