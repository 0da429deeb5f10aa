"""One device's lazy graph: what waits in it, and launching that or a cached program."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch_xla
from torch import Tensor
from torch_xla.core.xla_builder import create_placeholder_tensor

from sparkgap.core import torch_private
from sparkgap.core.threads import in_turn, turn
from sparkgap.engines.base import HostRoundTrip, Layout, ReplayEngine
from sparkgap.engines.lazy import bounds
from sparkgap.engines.torch_xla import failures, living, private, reads, seeds

_T = TypeVar("_T")


class LazyDevice(ReplayEngine):
    """The part of the engine that its programs need."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seeds = seeds.of(device)
        self.last_draws: Sequence[int] = ()
        """The seeds that the last program with random operations needed."""
        self._ahead: list[tuple[Tensor, Tensor]] = []
        self._clean_at = -1
        self._is_host = private.runtime.device_type() == "CPU"

    @in_turn
    def flush(self) -> None:
        self.seeds.settle()
        if not self.is_clean():
            self._limit_unchecked()
            torch_xla.sync(reset_scope=False)
            self._clean_at = private.graphs.tensors_made()
        self.seeds.renew()

    def random_state(self) -> None:
        return None

    @in_turn
    def set_random_state(self, state: Tensor | None) -> None:
        self.seeds.settle()
        self.seeds.renew()

    def is_clean(self) -> bool:
        """Whether nothing has been recorded since the last flush, which visits every live tensor."""
        return private.graphs.tensors_made() == self._clean_at

    def note_work(self) -> None:
        """For work that `is_clean` misses: a 0 or 1 that is copied into a scalar is recorded, and makes no tensor."""
        self._clean_at = -1

    @in_turn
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

    @in_turn
    def upload(self, tensors: Sequence[Tensor], layouts: Sequence[Layout] = ()) -> list[Tensor]:
        """Each call costs more than a small tensor does, so the next program's likely seeds go too."""
        living.note(tensor for tensor in tensors if type(tensor) is not Tensor)  # Parameters will take the copies in.
        likely = self.seeds.foresee(self.last_draws)
        uploaded = self._send([*detached(tensors), *likely], layouts)
        self._ahead = list(zip(likely, uploaded[len(tensors) :], strict=True))
        return uploaded[: len(tensors)]

    def on_device(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return device copies of host tensors, taken from the last upload where it guessed right."""
        found = [next((copy for guess, copy in self._ahead if _is_equal(guess, tensor)), None) for tensor in tensors]
        missing = [tensor for tensor, copy in zip(tensors, found, strict=True) if copy is None]
        uploaded = iter(self._send(missing) if missing else ())
        return [next(uploaded) if copy is None else copy for copy in found]

    def placeholder(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.without_recording(create_placeholder_tensor, tuple(shape), dtype)

    @in_turn
    def fill(self, target: Tensor, value: Tensor) -> None:
        private.graphs.replace(target, value)
        torch_private.announce_update(target)

    @contextmanager
    def scratch_graph(self) -> Iterator[None]:
        """Trace without consequences: nothing recorded in the block ever runs, and no random number is spent."""
        with turn:
            self.flush()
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

    def _send(self, tensors: Sequence[Tensor], layouts: Sequence[Layout] = ()) -> list[Tensor]:
        return self.without_recording(private.graphs.upload, tensors, self.device)

    def _limit_unchecked(self) -> None:
        if bounds.is_overdue():
            self.download([])


def detached(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors]


def _is_equal(one: Tensor, other: Tensor) -> bool:
    return one.dtype == other.dtype and one.equal(other)
