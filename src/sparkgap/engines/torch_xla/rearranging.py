"""Notice that a view shows other elements than before. A lazy tensor's strides and offset never say so."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparkgap.core import torch_private

_OPERATORS = ("t_", "transpose_", "as_strided_", torch_private.BEFORE_ASSIGNING_DATA)
_counts: Counter[int] = Counter()


def count_rearrangements(library: torch.library.Library) -> None:
    _counts.clear()
    for name in _OPERATORS:
        kernel = partial(_counting, torch_private.kernel_in_force(name, "AutogradXLA"))
        library.impl(name, kernel, "AutogradXLA", with_keyset=True, allow_override=True)


def count_of(tensor: Tensor) -> int:
    """It need not start at zero, since the tensor may have the `id` of an earlier one."""
    return _counts.get(id(tensor), 0)


def _counting(kernel: Callable[..., Any], keys: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    _counts[id(tensor)] += 1
    return kernel(keys, tensor, *args, **kwargs)
