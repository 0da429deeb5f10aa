"""Reads of device values on the host: who makes them, and fetching a step's values together."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparkgap.engines.torch_xla import private

listeners: list[Callable[[], None]] = []
"""Each is called just before user code reads a device value."""
substitute: Callable[[Tensor], Tensor] | None = None
"""Gives the answer to such a read, where tensors have no values."""

_expected: dict[int, Tensor] = {}
_fetched: dict[int, Tensor] = {}


def expect(tensors: Sequence[Tensor] = ()) -> None:
    """Fetch all of these with the first of them that is read. This replaces the previous call's."""
    _fetched.clear()
    _expected.clear()
    _expected.update({private.graphs.tensor_id(tensor): tensor for tensor in tensors})


def fetch_expected() -> None:
    if _expected and not _fetched:
        # A tensor that has changed in place since has a new id, and its value belongs under that.
        current = list(_expected.values())
        _fetched.update(zip(map(private.graphs.tensor_id, current), private.spmd.download(current), strict=True))


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    ids = list(map(private.graphs.tensor_id, tensors)) if _expected else []
    if not ids or not _expected.keys() >= set(ids):
        return private.spmd.download(tensors)
    fetch_expected()
    return [_fetched[key].clone() for key in ids] if _fetched.keys() >= set(ids) else private.spmd.download(tensors)


def announce() -> None:
    for listener in listeners:
        listener()


def intercept_scalar_reads(library: torch.library.Library) -> None:
    stock = torch.library.get_kernel("aten::_local_scalar_dense", "XLA")

    def read(keys: Any, tensor: Tensor) -> Any:
        announce()
        if substitute:
            return substitute(tensor).item()
        return (
            download([tensor])[0].item()
            if private.graphs.tensor_id(tensor) in _expected
            else stock.call_boxed(keys, tensor)
        )

    library.impl("_local_scalar_dense", read, "XLA", with_keyset=True)
