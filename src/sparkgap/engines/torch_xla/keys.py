"""Give each graph a key of its own in torch_xla's caches, in memory and on disk.

torch_xla's key does not say which of two like tensors an operation reads, so `(a + b, a * 2)` would get the program of
`(a + b, b * 2)`: https://github.com/pytorch/xla/issues/8353. It also omits the matmul precision, and some attributes of
operators. A digest of the lowered graph covers them all.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from sparkgap.core import matmul, torch_private
from sparkgap.engines.torch_xla import living, private

# By default a TPU multiplies float32 matrices in bfloat16. torch's own setting decides instead.
_MATMUL_PRECISION = {"highest": "highest", "high": "high", "medium": "default"}


@contextmanager
def following_precision() -> Iterator[None]:
    precision = _MATMUL_PRECISION[matmul.precision()]
    with private.graphs.matmul_precision(precision), private.graphs.adding_to_keys(precision):
        yield


@contextmanager
def keyed(outputs: Sequence[Tensor]) -> Iterator[None]:
    """For a block that compiles or runs the graph behind `outputs`. No launch may be under way."""
    with following_precision():
        digest = hashlib.blake2b(private.graphs.lowered(outputs), digest_size=16).hexdigest()
        with private.graphs.adding_to_keys(digest):
            yield


def waiting(device: torch.device) -> list[Tensor]:
    """The tensors that a cut would compute, in its order, but for those that only autograd's records hold."""
    tensors = [tensor for tensor in living.tensors() if tensor.device == device]
    # What was written through a view that is gone waits in the storage, out of sight, until a tensor takes it in.
    # One for each storage is enough, and the others stay stale, at no cost.
    takers = sorted(tensors, key=lambda t: (torch_private.is_lazy_base(t), -_age(t)))
    private.graphs.refresh_views(list({torch_private.storage_id(tensor): tensor for tensor in takers}.values()))
    values = {private.graphs.tensor_id(value): value for value in map(torch_private.lazy_value, tensors)}
    return private.graphs.uncomputed([values[number] for number in sorted(values)])


def _age(tensor: Tensor) -> int:
    return int(private.graphs.tensor_id(torch_private.lazy_value(tensor)))
