"""One started XLA device."""

import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from jax import lax
from torch import Tensor
from torch.nn import Parameter

from sparkgap.core import torch_guard, torch_private
from sparkgap.core.environment import ignoring_warnings, shared, trim_heap
from sparkgap.core.threads import starting_within
from sparkgap.core.torch_device import KEY
from sparkgap.engines import host
from sparkgap.engines.base import DeviceLost, Layout, Rehearsal, ReplayEngine, TensorFunction
from sparkgap.engines.jax import cache, composites, functions, launches, pools, program, target, tensors, transfers
from sparkgap.engines.jax.target import Target
from sparkgap.engines.lazy import autocast, bounds, experts, inference, rearranging, recompute, sparse

_LARGE_BYTES = 2**24
_FRAMES = 12


@shared
@contextmanager
def _kernels_above_autograd() -> Iterator[None]:
    with torch_private.scoped_kernels() as library, ExitStack() as stack:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
            kernels = composites.install(library)
            autocast.autocast_as_on_cpu(library, f"Autocast{KEY}", tensors.NAME, kernels["lstm.input"])
            stack.enter_context(sparse.refusing_sparse_tensors(library, KEY))
            experts.route_on_device(library, f"Autograd{KEY}", tensors.is_own)
            bounds.check_indices(library, f"Autograd{KEY}", tensors.is_own)
            stack.enter_context(rearranging.counting(library, f"Autograd{KEY}"))
        # JAX warns at every fork. A DataLoader's workers never use it.
        stack.enter_context(ignoring_warnings(r"os\.fork\(\) was called"))
        yield


@contextmanager
def _autocast_default_of_the_cpu() -> Iterator[None]:
    """It lasts as long as the thread."""
    torch.set_autocast_dtype(tensors.NAME, torch.bfloat16)
    yield


_preparing_threads = shared(lambda: starting_within(_autocast_default_of_the_cpu))


class JaxEngine(ReplayEngine):
    name = "jax"
    place_probes = (Tensor.data_ptr, Tensor.size, Tensor.is_contiguous)

    def __init__(self, where: Target) -> None:
        self.device, self._target = tensors.device(), where
        self._select()
        self._operators = Counter(host.computed)
        self._compiles = len(cache.compile_times)
        self._debug = False

    def _select(self) -> None:
        if getattr(target, "current", self._target) is not self._target:
            with suppress(DeviceLost):  # The tensors of that run say so when they are read.
                launches.flush()
        target.current = self._target

    @contextmanager
    def activated(self, debug: bool = False, on_host_read: Callable[[], None] | None = None) -> Iterator[None]:
        with ExitStack() as stack:
            self._select()
            torch_guard.protect_from_ctrl_c()
            stack.enter_context(_autocast_default_of_the_cpu())
            stack.enter_context(_preparing_threads())
            stack.enter_context(inference.autograd_state())
            stack.enter_context(inference.as_no_grad())
            stack.enter_context(_kernels_above_autograd())
            if on_host_read:
                transfers.listeners.append(on_host_read)
                stack.callback(transfers.listeners.remove, on_host_read)
            stack.callback(bounds.pending.clear)
            stack.callback(self.download_later, [])
            self._debug = debug
            yield
            with suppress(DeviceLost):  # The run has been told, or never needed those results.
                self.flush()
                self.download([])

    def upload(self, tensors: Sequence[Tensor], layouts: Sequence[Layout] = ()) -> list[Tensor]:
        return transfers.upload(tensors)

    def download(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self._target.platform == "cpu" and sum(tensor.nbytes for tensor in tensors) > _LARGE_BYTES:
            trim_heap()  # What the CPU backend has freed stays in its threads' heaps, so a model would count twice.
        return transfers.download(tensors)

    def download_later(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        transfers.expected = transfers.Expected(tensors)
        return transfers.expected

    def flush(self) -> None:
        if launches.has_work() and bounds.is_overdue():
            self.download([])
        launches.flush()

    def random_state(self) -> None:
        return None

    def set_random_state(self, state: Tensor | None) -> None:
        """Each random operation takes its seed from torch's generator when it is recorded."""

    def rehearse(self, function: TensorFunction, inputs: Sequence[Tensor]) -> Rehearsal:
        return program.rehearse(function, inputs)

    def compile(
        self, function: TensorFunction, inputs: Sequence[Tensor], keep: Collection[int] = (), early: int = 0
    ) -> TensorFunction:
        return program.Program(function, inputs, keep, early)

    def arrangement(self) -> int:
        return rearranging.total()

    def pool(self, inputs: Sequence[Tensor], buffers: Sequence[Tensor] = ()) -> None:
        if self.runs_programs:
            pools.form([*(each for each in inputs if type(each) is Parameter), *buffers])

    def unpool(self, inputs: Sequence[Tensor]) -> None:
        pools.dissolve(map(tensors.value_of, filter(tensors.is_own, inputs)))

    def placeholder(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        form = tensors.form_of(tuple(shape), dtype, None)
        return tensors.new(tensors.Value(form), form.layout)

    def fill(self, target: Tensor, value: Tensor) -> None:
        storage: Any = target.untyped_storage()
        storage.value = tensors.value_of(value)

    def new_compiles(self) -> list[float]:
        times, self._compiles = cache.compile_times[self._compiles :], len(cache.compile_times)
        if times and self._debug:
            frames = "".join(traceback.format_stack(limit=_FRAMES)[:-1])
            text = f"{len(times)} new program(s) compiled in {sum(times):.2f} s by the time of this call:\n{frames}"
            print("\n".join(f"Compilation Analysis: {line}" for line in text.splitlines()), file=sys.stderr)
        return times

    def new_cpu_operators(self) -> dict[str, int]:
        before, self._operators = self._operators, Counter(host.computed)
        return dict(self._operators - before)

    def recomputed(self, region: Callable[..., Sequence[Any]], *args: Any, **options: Any) -> Sequence[Any]:
        return recompute.recomputed(_fence, region, *args, **options)


def _fence(values: list[Tensor]) -> None:
    for tensor, fenced in zip(values, functions.apply(_barrier, values), strict=True):
        tensor.copy_(fenced)


def _barrier(*values: Any) -> Any:
    return lax.optimization_barrier(values)
