"""Reads of device values on the host: who makes them, and fetching a step's values together."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from sparkgap.core.threads import in_turn
from sparkgap.engines import host
from sparkgap.engines.base import HostRoundTrip
from sparkgap.engines.lazy import bounds
from sparkgap.engines.torch_xla import failures, keys, other_threads, private

listeners: list[Callable[[], None]] = []
"""Each is called just before user code reads a device value."""
substitute: Callable[[Tensor], Tensor] | None = None
"""Gives the answer to such a read, where tensors have no values."""

_expected: dict[int, Tensor] = {}
_fetched: dict[int, Tensor] = {}
_forbidding: list[dict[str, int]] = []
"""Within `forbidden`, the counts of operators on the host at its start."""
_due: list[bounds.Check] = []
"""The checks that are as old as the expected tensors. A later one would make their fetch wait for a later step."""


@in_turn
def expect(tensors: Sequence[Tensor] = ()) -> None:
    """Fetch all of these with the first of them that is read. This replaces the previous call's."""
    _fetched.clear()
    _expected.clear()
    _expected.update({private.graphs.tensor_id(tensor): tensor for tensor in tensors})
    _due[:] = bounds.pending if tensors else ()


def fetch_expected() -> None:
    if _expected and not _fetched:
        # A tensor that has changed in place since has a new id, and its value belongs under that.
        current, due = list(_expected.values()), set(map(id, _due))
        values = _fetch(current, [check for check in bounds.pending if id(check) in due])
        _fetched.update(zip(map(private.graphs.tensor_id, current), values, strict=True))


@in_turn
def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    other_threads.free_unused()
    ids = list(map(private.graphs.tensor_id, tensors)) if _expected else []
    if ids and _expected.keys() >= set(ids):
        fetch_expected()
        if _fetched.keys() >= set(ids):
            return [_fetched[key].clone() for key in ids]
    return _fetch(tensors, bounds.pending)


@contextmanager
def forbidden() -> Iterator[None]:
    """Raise HostRoundTrip at the block's first transfer to the host, or after it if it computed there."""
    _forbidding.append(private.graphs.cpu_operators())
    try:
        yield
        _refuse_host_work(None)
    finally:
        _forbidding.pop()


def _refuse_host_work(otherwise: str | None) -> None:
    used = [name for name, count in private.graphs.cpu_operators().items() if count != _forbidding[-1].get(name, 0)]
    if cause := next(iter(used), otherwise):
        raise HostRoundTrip(cause)


def _fetch(tensors: Sequence[Tensor], checks: Sequence[bounds.Check]) -> list[Tensor]:
    """One transfer, which carries those of `checks` that need no program of their own."""
    if any(wide := [tensor.dtype == torch.complex128 for tensor in tensors]):  # A transfer drops their imaginary parts.
        parts = _fetch([torch.view_as_real_copy(t) if w else t for t, w in zip(tensors, wide, strict=True)], checks)
        return [torch.view_as_complex(part) if w else part for part, w in zip(parts, wide, strict=True)]
    if _forbidding:
        _refuse_host_work("a copy to the host")
    failures.wait()
    failures.refuse_lost(tensors)
    needs_program = bool(private.graphs.uncomputed(tensors))
    checks = [
        check
        for check in checks
        if not failures.is_lost([check.extremes]) and (needs_program or private.graphs.is_buffer(check.extremes))
    ]
    everything = [*tensors, *(check.extremes for check in checks)]
    with keys.keyed(private.graphs.uncomputed(everything)) if needs_program else nullcontext():
        values = private.spmd.download(everything) if everything else []
    bounds.judge(checks, values[len(tensors) :])
    return values[: len(tensors)]


def announce() -> None:
    for listener in listeners:
        listener()


def read(tensor: Tensor) -> Tensor:
    """For a read that the user's code makes."""
    announce()
    return substitute(tensor) if substitute else download([tensor])[0]


def intercept_reads(library: torch.library.Library) -> None:
    """Take over the ways to the host other than `to`: a scalar, a copy, and an operator that the device lacks."""
    scalar, copy = (torch.library.get_kernel(f"aten::{name}", "XLA") for name in ("_local_scalar_dense", "copy_"))

    def read_scalar(keyset: Any, tensor: Tensor) -> Any:
        if substitute or private.graphs.tensor_id(tensor) in _expected:
            return read(tensor).item()
        announce()
        return scalar.call_boxed(keyset, tensor)  # It counts the read, and calls `_to_cpu`.

    def copy_(keyset: Any, target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
        if source.device.type == "xla" and target.is_cpu:
            return target.copy_(read(source))
        return copy.call_boxed(keyset, target, source, non_blocking)

    def to_cpu(tensors: Sequence[Tensor]) -> list[Tensor]:
        tensors = host.without_numbers(tensors)
        values = iter(download([tensor for tensor in tensors if tensor is not None and tensor.device.type == "xla"]))
        return [next(values) if tensor is not None and tensor.device.type == "xla" else tensor for tensor in tensors]

    library.impl("_local_scalar_dense", read_scalar, "XLA", with_keyset=True)
    library.impl("copy_", copy_, "XLA", with_keyset=True)
    library.impl("_to_cpu", to_cpu, "XLA")
