"""One started XLA device."""

import functools
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar
from unittest import mock

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch import Tensor
from torch_xla.core.xla_builder import create_placeholder_tensor

from sparkgap.core import torch_private
from sparkgap.core.environment import shared, trim_heap
from sparkgap.engines.base import DeviceLost, HostRoundTrip, Rehearsal, TensorFunction
from sparkgap.engines.torch_xla import (
    analysis,
    bounds,
    cache,
    copies,
    cuts,
    failures,
    inference,
    keys,
    private,
    program,
    reads,
    seeds,
)
from sparkgap.engines.torch_xla.kernels import install as kernels

_T = TypeVar("_T")
_LARGE_BYTES = 2**24
_ASYNC_CLIENT = "PJRT_CPU_ASYNC_CLIENT"

# A run that reads nothing for this many launches pays for one small download, to have its indices checked.
_MAX_UNCHECKED = 100


@contextmanager
def _kernels(on_host: bool, on_mesh: bool) -> Iterator[None]:
    """The engine's own kernels come last, so they wrap the corrected ones."""
    with kernels.corrected_kernels(on_host, on_mesh), torch_private.scoped_kernels() as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
            copies.separate_copies(library)
            reads.intercept_reads(library)
            bounds.check_indices(library)
        with private.graphs.around_cuts(cuts.guarded):
            yield


_corrected_kernels = functools.cache(lambda *target: shared(lambda: _kernels(*target)))
_offering_device_module = shared(seeds.offering_device_module)
_following_precision = shared(keys.following_precision)
_inference_as_no_grad = shared(inference.as_no_grad)
_following_manual_seed = shared(lambda: torch_private.on_manual_seed(seeds.restart_all))


class XLARuntime:
    """Implements `Runtime` on torch_xla's lazy tensors."""

    def __init__(self, index: int) -> None:
        cache.use_persistent_cache()
        devices = [torch_xla.device()] if private.runtime.is_spmd() else _start_devices()
        if index >= len(devices):
            raise RuntimeError(
                f"xla:{index} does not exist: the runtime gave this process {len(devices)} device(s). "
                f"Pass an index up to {len(devices) - 1}."
            )
        self.device: torch.device = devices[index]
        self.seeds = seeds.of(self.device)
        self._operators = private.graphs.cpu_operators()
        self._ahead: list[tuple[Tensor, Tensor]] = []
        self.last_program: program.XLAProgram | None = None
        self._counter = private.graphs.compile_count()
        self._clean_at = -1
        self._oldest_check: tuple[bounds.Check | None, int] = (None, 0)
        self._is_host = private.runtime.device_type() == "CPU"
        self._is_mesh = bool(private.runtime.is_spmd())
        self._fillers: dict[tuple[torch.Size, torch.dtype], Tensor] = {}
        self._on_compile: Callable[[int], None] | None = None

    @contextmanager
    def activated(self, debug: bool = False, on_host_read: Callable[[], None] | None = None) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(torch_xla.device, torch_xla.device().index)
            torch_xla.device(self.device.index)
            stack.enter_context(inference.autograd_state())
            stack.enter_context(_inference_as_no_grad())
            stack.enter_context(_following_precision())
            stack.enter_context(failures.outlasting(_corrected_kernels(self._is_host, self._is_mesh)))
            stack.enter_context(_following_manual_seed())
            stack.enter_context(_offering_device_module())
            if on_host_read:
                reads.listeners.append(on_host_read)
                stack.callback(reads.listeners.remove, on_host_read)
            stack.callback(self._release)
            if debug:
                self._on_compile = stack.enter_context(analysis.analysing())
            self.seeds.renew()
            stack.callback(self.seeds.settle)
            yield
            if bounds.pending:
                with suppress(DeviceLost):  # The run has been told, or never needed those results.
                    self.cut()
                    self.download([])

    def _release(self) -> None:
        reads.expect()
        bounds.pending.clear()
        self._fillers.clear()
        self._ahead, self._oldest_check, self.last_program = [], (None, 0), None

    def cut(self) -> None:
        self.seeds.settle()
        if not self.is_clean():
            self._limit_unchecked()
            torch_xla.sync(reset_scope=False)
            self._clean_at = private.graphs.tensors_made()
        self.seeds.renew()

    def cut_behind(self, results: Sequence[Tensor]) -> None:
        self.cut()

    def _limit_unchecked(self) -> None:
        """Call this before each launch."""
        oldest = bounds.pending[0] if bounds.pending else None
        launches = self._oldest_check[1] + 1 if oldest and oldest is self._oldest_check[0] else 0
        self._oldest_check = (oldest, launches)
        if launches >= _MAX_UNCHECKED:
            self.download([])

    def follow_host_seed(self) -> None:
        self.seeds.settle()
        self.seeds.renew()

    def random_state(self) -> None:
        return None

    def set_random_state(self, state: Tensor) -> None:
        raise RuntimeError("An XLA device has no random state of its own.")

    def is_clean(self) -> bool:
        """Whether nothing has been recorded since the last cut. A cut visits every live tensor, so this saves time."""
        return private.graphs.tensors_made() == self._clean_at

    def without_recording(self, function: Callable[..., _T], *args: Any) -> _T:
        """Call a function that makes tensors but leaves no work behind."""
        was_clean = self.is_clean()
        result = function(*args)
        if was_clean:
            self._clean_at = private.graphs.tensors_made()
        return result

    def launch(self, key: bytes, arguments: Sequence[Tensor]) -> list[Tensor]:
        if self._is_host:
            # The CPU backend holds torch_xla's device lock until a program ends, and every read needs that lock.
            # So this launch waits for the last one anyway, while a read after it would wait for this one too.
            reads.fetch_expected()
        self._limit_unchecked()
        failures.refuse_lost(arguments)
        try:
            return self.without_recording(private.graphs.run_cached, key, arguments)
        except RuntimeError as error:
            if private.graphs.is_eviction(error):
                raise
            raise failures.noted(error) from error

    def fence(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        clones = [tensor.detach().clone() for tensor in tensors]
        xm.optimization_barrier_(clones)
        return clones

    def new_compiles(self) -> list[float]:
        counter = private.graphs.compile_count()
        # Users may clear torch_xla's counters at any time.
        new = counter - self._counter if counter >= self._counter else counter
        self._counter = counter
        if new and self._on_compile:
            self._on_compile(new)
        return private.graphs.compile_times(new) if new else []

    def new_cpu_operators(self) -> dict[str, int]:
        before, self._operators = self._operators, private.graphs.cpu_operators()
        return {
            name: count - before.get(name, 0) for name, count in self._operators.items() if count > before.get(name, 0)
        }

    def upload_ahead(self, tensors: Sequence[Tensor], likely: Sequence[Tensor]) -> list[Tensor]:
        likely = [*likely, *self.seeds.foresee(self.last_program.draws if self.last_program else ())]
        uploaded = self._upload_batch(tensors, likely)
        self._ahead = list(zip(likely, uploaded[len(tensors) :], strict=True))
        return uploaded[: len(tensors)]

    def _upload_batch(self, tensors: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
        return self.upload([*tensors, *others])

    def upload_like(self, tensors: Sequence[Tensor], model: Tensor) -> list[Tensor]:
        return self.upload(tensors)

    def spread(self, batch: Any) -> Any:
        return batch

    def is_whole(self, tensor: Tensor) -> bool:
        return True

    def laid_out_like(self, tensor: Tensor, model: Tensor) -> Tensor:
        return tensor

    def on_device(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return device copies of host tensors, taken from the last `upload_ahead` where it guessed right."""
        found = [next((copy for guess, copy in self._ahead if _is_equal(guess, tensor)), None) for tensor in tensors]
        missing = [tensor for tensor, copy in zip(tensors, found, strict=True) if copy is None]
        uploaded = iter(self.upload(missing) if missing else ())
        return [next(uploaded) if copy is None else copy for copy in found]

    def upload(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return self.without_recording(private.graphs.upload, _detached(tensors), self.device)

    def download(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self._is_host and sum(tensor.nbytes for tensor in tensors) > _LARGE_BYTES:
            # What the CPU backend has freed stays in its own threads' heaps, so a model that moves would count twice.
            trim_heap()
        return reads.download(_detached(tensors))

    def expect_reads(self, tensors: Sequence[Tensor]) -> None:
        reads.expect(_detached(tensors))

    def placeholder(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.without_recording(create_placeholder_tensor, tuple(shape), dtype)

    @staticmethod
    def fill(target: Tensor, value: Tensor) -> None:
        private.graphs.replace(target, value)
        torch_private.announce_update(target)

    def views(self, flat: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
        views, start = [], 0
        for shape in shapes:
            piece = flat[start : start + shape.numel()]
            view = piece.view(shape)
            # Dropping the recorded operations keeps them out of the next cut. A stale view records them when read.
            private.graphs.replace(piece, self._filler(piece))
            private.graphs.replace(view, self._filler(view))
            views.append(view)
            start += shape.numel()
        torch_private.announce_update(flat)
        return views

    def _filler(self, like: Tensor) -> Tensor:
        """What a stale view holds. A placeholder would not do, as a view of that view is computed from it."""
        key = (like.shape, like.dtype)
        if key not in self._fillers:
            (self._fillers[key],) = self.upload([torch.zeros(like.shape, dtype=like.dtype, device="cpu")])
        return self._fillers[key]

    def rehearse(self, function: TensorFunction, inputs: Sequence[Tensor]) -> Rehearsal:
        return program.rehearse(self, function, inputs)

    def compile(self, function: TensorFunction, inputs: Sequence[Tensor], keep: Collection[int] = ()) -> TensorFunction:
        return program.XLAProgram(self, function, inputs, keep)

    @contextmanager
    def on_device_only(self) -> Iterator[None]:
        before = private.graphs.host_operations()
        yield
        used = [name for name, count in private.graphs.host_operations().items() if count != before.get(name, 0)]
        if used:
            raise HostRoundTrip(used[0])

    @contextmanager
    def scratch_graph(self) -> Iterator[None]:
        """Trace without consequences: nothing recorded in the block ever runs, and no random number is spent."""
        self.cut()
        failures.wait()
        host_state = torch.get_rng_state()
        try:
            with bounds.collecting():
                yield
            if not torch.equal(host_state, torch.get_rng_state()):
                raise HostRoundTrip("a random number generator")
        finally:
            private.graphs.discard_pending(self.device)
            torch.set_rng_state(host_state)
            self.seeds.renew()


def _start_devices() -> list[torch.device]:
    """torch_xla launches programs from a thread of its own, so the CPU backend need not hand each to yet another."""
    if private.runtime.device_type() != "CPU" or _ASYNC_CLIENT in os.environ:
        return list(torch_xla.devices())
    with mock.patch.dict(os.environ, {_ASYNC_CLIENT: "0"}):
        return list(torch_xla.devices())


def _is_equal(one: Tensor, other: Tensor) -> bool:
    return one is other or (one.dtype == other.dtype and one.equal(other))


def _detached(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors]
