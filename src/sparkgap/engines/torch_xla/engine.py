"""One started XLA device."""

import functools
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch import Tensor

from sparkgap.core import torch_files, torch_private
from sparkgap.core.environment import shared, trim_heap
from sparkgap.core.threads import in_turn
from sparkgap.engines import packs
from sparkgap.engines.base import DeviceLost, Rehearsal, TensorFunction
from sparkgap.engines.lazy import bounds, inference, rearranging, recompute
from sparkgap.engines.torch_xla import (
    analysis,
    cache,
    copies,
    cuts,
    failures,
    keys,
    other_threads,
    private,
    program,
    reads,
    seeds,
)
from sparkgap.engines.torch_xla.kernels import install as kernels
from sparkgap.engines.torch_xla.lazy import LazyDevice, detached

_LARGE_BYTES = 2**24
_ASYNC_CLIENT = "PJRT_CPU_ASYNC_CLIENT"


@contextmanager
def _kernels(on_host: bool, on_mesh: bool) -> Iterator[None]:
    """The engine's own kernels come last, so they wrap the corrected ones."""
    with kernels.corrected_kernels(on_host, on_mesh), torch_private.scoped_kernels() as library, ExitStack() as stack:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
            copies.separate_copies(library)
            reads.intercept_reads(library)
            stack.enter_context(rearranging.counting(library, "AutogradXLA"))
            bounds.check_indices(library, "AutogradXLA", torch_private.is_lazy)
        with private.graphs.around_cuts(cuts.guarded):
            yield


_corrected_kernels = functools.cache(lambda *target: shared(lambda: _kernels(*target)))
_offering_device_module = shared(seeds.offering_device_module)
_following_precision = shared(keys.following_precision)
_saving_legacy_files = shared(lambda: torch_files.legacy_files_from_the_host("xla"))
_following_manual_seed = shared(lambda: torch_private.on_manual_seed(seeds.restart_all))


class XLAEngine(LazyDevice):
    name = "torch_xla"
    place_probes = (torch_private.storage_id, rearranging.count_of)
    pieces_take_complex = False  # Most need the host, and the cut after a failed attempt at `stft` ends the process.

    def __init__(self, index: int) -> None:
        cache.use_persistent_cache()
        devices = [torch_xla.device()] if private.runtime.is_spmd() else _start_devices()
        if index >= len(devices):
            raise RuntimeError(
                f"xla:{index} does not exist: the runtime gave this process {len(devices)} device(s). "
                f"Pass an index up to {len(devices) - 1}."
            )
        super().__init__(devices[index])
        self._operators = private.graphs.cpu_operators()
        self._counter = private.graphs.compile_count()
        self._is_mesh = bool(private.runtime.is_spmd())
        self._fillers: dict[tuple[torch.Size, torch.dtype], Tensor] = {}
        self._on_compile: Callable[[int], None] | None = None

    @contextmanager
    def activated(self, debug: bool = False, on_host_read: Callable[[], None] | None = None) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(torch_xla.device, torch_xla.device().index)
            torch_xla.device(self.device.index)
            stack.enter_context(inference.autograd_state())
            stack.enter_context(inference.as_no_grad())
            stack.enter_context(_following_precision())
            stack.enter_context(failures.outlasting(_corrected_kernels(self._is_host, self._is_mesh)))
            stack.enter_context(_following_manual_seed())
            stack.enter_context(_offering_device_module())
            stack.enter_context(_saving_legacy_files())
            stack.enter_context(other_threads.taking_turns())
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
                    self.flush()
                    self.download([])

    def _release(self) -> None:
        reads.expect()
        bounds.pending.clear()
        self._fillers.clear()
        self._ahead, self.last_draws = [], ()

    def arrangement(self) -> int:
        return rearranging.total()

    def take_thread(self) -> None:
        other_threads.stop_taking_turns()

    def compiles_on_this_thread(self) -> bool:
        return not other_threads.is_taking_turns()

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

    def download(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self._is_host and sum(tensor.nbytes for tensor in tensors) > _LARGE_BYTES:
            # What the CPU backend has freed stays in its own threads' heaps, so a model that moves would count twice.
            trim_heap()
        return packs.download(detached(tensors), reads.download)

    def download_later(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """A read of any of them, until the next call, fetches them all."""
        reads.expect(detached(tensors))
        return super().download_later(tensors)

    @in_turn
    def split(self, flat: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
        """These views cost nothing until they are read."""
        views, start = [], 0
        for shape in shapes:
            piece = flat[start : start + shape.numel()]
            view = piece.view(shape)
            # Dropping the recorded operations keeps them out of the next flush. A stale view records them when read.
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
            (self._fillers[key],) = self._send([torch.zeros(like.shape, dtype=like.dtype, device="cpu")])
        return self._fillers[key]

    def rehearse(self, function: TensorFunction, inputs: Sequence[Tensor]) -> Rehearsal:
        return program.rehearse(self, function, inputs)

    def compile(
        self, function: TensorFunction, inputs: Sequence[Tensor], keep: Collection[int] = (), early: int = 0
    ) -> TensorFunction:
        return program.XLAProgram(self, function, inputs, keep)

    def recomputed(self, region: Callable[..., Sequence[Any]], *args: Any, **options: Any) -> Sequence[Any]:
        return recompute.recomputed(xm.optimization_barrier_, region, *args, **options)


def _start_devices() -> list[torch.device]:
    """torch_xla launches programs from a thread of its own, so the CPU backend need not hand each to yet another."""
    if private.runtime.device_type() != "CPU" or _ASYNC_CLIENT in os.environ:
        return list(torch_xla.devices())
    with mock.patch.dict(os.environ, {_ASYNC_CLIENT: "0"}):
        return list(torch_xla.devices())
