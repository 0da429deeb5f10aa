"""Lazy graphs, their programs and their counters."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import compress
from typing import Any
from unittest import mock

import torch
import torch_xla
from torch import Tensor
from torch_xla.core.xla_builder import create_placeholder_tensor
from torch_xla.debug import metrics

from sparkgap.core import torch_private
from sparkgap.core.environment import variable
from sparkgap.engines import host

_C = torch_xla._XLAC
_is_spmd = torch_xla.runtime.is_spmd

tensor_id = _C._xla_get_tensor_id
"""A number that is never reused, and that changes with most in-place updates."""
value_id = _C._unique_id_for_ir_and_data
"""The address of a tensor's graph node. It changes with every in-place update, and is reused once freed."""
trace_span = _C.profiler.TraceMe
"""The public `Trace` also opens a scope of the graph, within which a cut fails."""
refresh_views = _C._check_tensor_need_materialization
"""Record the operations that bring stale views up to date, as a side effect of asking about them."""
replace = _C._replace_xla_tensor
"""Point a tensor at another one's data. Its views do not notice."""
run_cached = _C._run_cached_graph
SEED_ID: int = _C._get_seed_info_id()


def next_seed(seed: int) -> int:
    """The position in torch_xla's random stream after one more random operation."""
    return (2531011 + 214013 * seed) % 2**64


def has_compiled() -> bool:
    return bool(_C._xla_computation_cache_is_initialized())


def compile_count() -> int:
    return metrics.counter_value("UncachedCompile") or 0


def tensors_made() -> int:
    """A counter that every recorded operation raises."""
    return _C._xla_counter_value("CreateXlaTensor") or 0


def compile_times(count: int) -> list[float]:
    """The seconds that the last `count` compiles took."""
    samples = (metrics.metric_data("CompileTime") or (0, 0, ()))[2]
    return [0.0] * (count - len(samples)) + [nanoseconds / 1e9 for _, nanoseconds in samples[-count:]]


def cpu_operators() -> dict[str, int]:
    """Count the operators that torch_xla has computed on the host. Reading a scalar is not one."""
    names = set(metrics.executed_fallback_ops()) - {"aten::_local_scalar_dense"}
    return dict(Counter({name: metrics.counter_value(name) or 0 for name in sorted(names)}) + host.computed)


@contextmanager
def matmul_precision(name: str) -> Iterator[None]:
    previous = _C._xla_get_mat_mul_precision()
    _C._xla_set_mat_mul_precision(name)
    try:
        yield
    finally:
        _C._xla_set_mat_mul_precision(previous)


def upload(tensors: Sequence[Tensor], device: torch.device, shardings: Sequence[Any] | None = None) -> list[Tensor]:
    copies = _C._xla_tensors_from_aten(tensors, [str(device)] * len(tensors), shardings)
    # That function takes uint16 for int16, and the wider ones likewise.
    return [copy if copy.dtype == each.dtype else each.to(device) for copy, each in zip(copies, tensors, strict=True)]


def wait_for_launches(tensors: Sequence[Tensor]) -> None:
    """Wait until the tensors have buffers. `wait_device_ops` would wait for ever after a program has failed."""
    _C._xla_sync_multi(tensors, [], True, False)


def wait_for_device() -> None:
    wait_for_launches([_token(_C._xla_get_default_device())])


@functools.cache
def _token(device: str) -> Tensor:
    """Any tensor of the default device will do, as torch_xla waits for the whole device."""
    token = create_placeholder_tensor((1,), torch.float32)
    return torch_private.lazy_value(token) if torch_private.is_lazy(token) else token  # It must not count as lost.


def uncomputed(tensors: Sequence[Tensor]) -> list[Tensor]:
    return list(compress(tensors, refresh_views(tensors)))


def has_work(device: torch.device) -> bool:
    """Whether a cut would compute anything."""
    try:
        return any(_C._check_device_tensor_need_materialization("SPMD:0" if _is_spmd() else str(device)))
    except RuntimeError:  # A failed compile has left a tensor with neither data nor operations.
        return True


def lacks_data(tensors: Sequence[Tensor]) -> bool:
    """Whether any of these is, or is computed from, a tensor without a buffer. No launch may be under way."""
    own = [tensor for tensor in tensors if tensor.device.type == "xla"]
    try:
        return any(map(_C._is_placecholder, own)) or any(_C._is_placecholder(t) for _, t in graph_inputs(own))
    except RuntimeError:
        return True


def is_buffer(tensor: Tensor) -> bool:
    """Whether the tensor is data on the device, and not the result of operations that are waiting."""
    return not any(refresh_views([tensor]))


def buffer_id(tensor: Tensor) -> int:
    """The address of the buffer of a tensor that has been computed."""
    return int(_C._get_tensors_handle([tensor])[0])


def graph_inputs(outputs: Sequence[Tensor]) -> list[tuple[int, Tensor]]:
    """List the parameters of the graph behind `outputs`, in order, each with the id of its tensor."""
    return list(zip(*_C._get_tensors_xla_device_data_node(outputs), strict=True))


def lowered(outputs: Sequence[Tensor]) -> bytes:
    """The graph behind `outputs` as serialized HLO. The process may crash if a launch is under way."""
    return bytes(_C._get_xla_tensors_hlo_proto(outputs))


def adding_to_keys(text: str) -> AbstractContextManager[None]:
    """torch_xla hashes this variable into each graph's key. Only its automatic sharding, which is off, parses it."""
    return variable("XLA_AUTO_SPMD_MESH", text)


def around_cuts(block: Callable[[], AbstractContextManager[None]]) -> AbstractContextManager[Any]:
    """Have `torch_xla.sync` and `mark_step` work within `block()`."""
    stock = _C._xla_step_marker

    def step_marker(*args: Any, **kwargs: Any) -> None:
        with block():
            stock(*args, **kwargs)

    return mock.patch.object(_C, "_xla_step_marker", step_marker)


def compile_graph(outputs: Sequence[Tensor], donors: Sequence[Tensor]) -> bytes:
    """Compile the graph behind `outputs` into torch_xla's cache without running it, and return its key."""
    for donor in donors:
        if not _C._set_buffer_donation(donor, True):
            raise RuntimeError("A tensor that should be an input of the program is a constant of it.")
    previous = _C._xla_get_enable_alias_with_buffer_donor_config()
    _C._xla_set_enable_alias_with_buffer_donor_config(True)
    try:
        key = _C._get_graph_hash(outputs)
        _C._xla_warm_up_cache(outputs, [])
    finally:
        _C._xla_set_enable_alias_with_buffer_donor_config(previous)
    return bytes(key)


def is_eviction(error: RuntimeError) -> bool:
    return "Failed to get computation by hash" in str(error)


def discard_pending(device: torch.device) -> None:
    """Drop all recorded work. The tensors that were waiting for it become unreadable."""
    _C._clear_pending_irs(str(device))
