"""What the rest of sparkgap may ask of a device."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from sparkgap.cluster.spec import Spec

TensorFunction = Callable[[Sequence[Tensor]], Sequence[Tensor | None]]
"""Takes tensors, may change them in place, and returns tensors."""


class HostRoundTrip(Exception):
    """A function needs a device value on the host, so it cannot be one device program."""


class DeviceLost(RuntimeError):
    """A program has failed on the device, so tensors that depend on it have no values."""


class Rehearsal(NamedTuple):
    """What a function does, learnt without running it on real data."""

    returned: list[bool]
    """For each output, whether it is a tensor rather than None."""
    mutated: list[int]
    """The positions of the inputs that change in place."""


class Memory(NamedTuple):
    """Memory figures in bytes."""

    used: int
    peak: int
    free: int
    limit: int
    of_host: bool
    """Whether these describe the host, because the device keeps no figures."""

    def figures(self) -> dict[str, float]:
        """In MB of 2**20 bytes. The first two names are those that Lightning's users already chart."""
        return {
            "avg. free memory (MB)": self.free / 2**20,
            "avg. peak memory (MB)": self.peak / 2**20,
            "memory in use (MB)": self.used / 2**20,
            "memory limit (MB)": self.limit / 2**20,
        }


class Held(NamedTuple):
    """A tensor that training keeps on the devices."""

    tensor: Tensor
    spec: Spec
    stays: bool
    """Whether it takes memory during programs that do not use it."""


def bytes_per_chip(tensor: Tensor, spec: Spec, mesh: Mapping[str, int]) -> int:
    ways = [math.prod(mesh[axis] for axis in axes) for axes in spec] or [1] * tensor.dim()
    return math.prod(-(-size // way) for size, way in zip(tensor.shape, ways, strict=True)) * tensor.element_size()


class Device(Protocol):
    """One started device."""

    @property
    def device(self) -> torch.device: ...

    def cut(self) -> None:
        """Start all recorded work, so that the next operation begins a new graph."""

    def upload(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copy host tensors to the device, in one call where it can."""

    def upload_like(self, tensors: Sequence[Tensor], model: Tensor) -> list[Tensor]:
        """Upload tensors of `model`'s shape, so that they lie on the devices as it does."""

    def download(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copy device tensors to the host, in one call where it can.

        Raises DeviceLost, or once an IndexError for an index out of range in earlier work, even if given no tensors.
        """

    def random_state(self) -> Tensor | None:
        """The state of the device's generator, or None if its seeds derive from the host's."""

    def set_random_state(self, state: Tensor) -> None: ...


class Runtime(Device, Protocol):
    """A device that records operations and runs them later, so that steps can be replayed."""

    def activated(
        self, debug: bool = False, on_host_read: Callable[[], None] | None = None
    ) -> AbstractContextManager[None]:
        """Put the process in the state that this device needs, and restore it afterwards."""

    def follow_host_seed(self) -> None:
        """Seed the operations that follow from the present state of torch's generator, as every cut does."""

    def fence(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return equal tensors, of which the compiler knows only that they exist once all of `tensors` do."""

    def new_compiles(self) -> list[float]:
        """The seconds that each compile since the last call took."""

    def new_cpu_operators(self) -> dict[str, int]:
        """Count the operators that were computed on the host since the last call."""

    def upload_ahead(self, tensors: Sequence[Tensor], likely: Sequence[Tensor]) -> list[Tensor]:
        """Upload `tensors`, and in the same call the host values that the next program is likely to be given."""

    def is_whole(self, tensor: Tensor) -> bool:
        """Whether each device holds all of the tensor."""

    def laid_out_like(self, tensor: Tensor, model: Tensor) -> Tensor:
        """Return an equal tensor that will lie on the devices as `model` does."""

    def cut_behind(self, results: Sequence[Tensor]) -> None:
        """Cut, and make sure that no cached program of a similar graph computes `results`. This takes a little time."""

    def expect_reads(self, tensors: Sequence[Tensor]) -> None:
        """Have the first read of any of these small tensors fetch them all. This replaces the previous call's."""

    def placeholder(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Make a tensor without data, which must not be read before `fill`."""

    def fill(self, target: Tensor, value: Tensor) -> None:
        """Hand `value`'s data to `target` and its views, without a copy."""

    def views(self, flat: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
        """Split a vector into views that cost nothing until they are read."""

    def rehearse(self, function: TensorFunction, inputs: Sequence[Tensor]) -> Rehearsal:
        """Trace `function` on stand-ins for `inputs`. Raises HostRoundTrip."""

    def on_device_only(self) -> AbstractContextManager[None]:
        """Raise HostRoundTrip after a block that computed anything on the host."""

    def compile(self, function: TensorFunction, inputs: Sequence[Tensor], keep: Collection[int] = ()) -> TensorFunction:
        """Compile `function` for tensors shaped like `inputs`, which are left as they are.

        Calling the result has the effect of calling `function`; it uploads host tensors that it is given. Inputs that
        change in place donate their buffers, except at the positions in `keep`.
        """


class MeshRuntime(Runtime, Protocol):
    """Many devices, on one host or several, which appear as one."""

    def upload_as(self, tensors: Sequence[Tensor], specs: Sequence[Spec]) -> list[Tensor]:
        """Send each device its shards of host tensors."""

    def upload_parts(self, tensors: Sequence[Tensor], axis: str) -> list[Tensor] | None:
        """Make tensors that are split over `axis`, given this host's rows. None if its devices need other rows."""

    def spread(self, batch: Any) -> Any:
        """Split the tensors of a batch of any structure, on the host or not, over the devices."""

    def save_planner(self) -> Any:
        """For torch.distributed.checkpoint."""
