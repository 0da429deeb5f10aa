"""What the rest of sparkgap may ask of an engine. A method with a body is one that an engine need not have."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sparkgap.cluster.spec import Spec
from sparkgap.core import torch_private

XLA_DEVICE_TYPES = ("xla", "jax")

TensorFunction = Callable[[Sequence[Tensor]], Sequence[Tensor | None]]
"""Takes tensors, may change them in place, and returns tensors."""
Layout = Spec | Tensor
"""How a tensor is to lie on a mesh: by a spec, or as another tensor does. An engine for one device ignores it."""


class HostRoundTrip(Exception):
    """A function needs a device value on the host, so it cannot be one device program."""


class Uncompilable(RuntimeError):
    """A vendor's compiler has refused a program. Its operators may still run one by one."""


class DeviceLost(RuntimeError):
    """A program has failed on the device, so tensors that depend on it have no values."""

    @classmethod
    def after(cls, cause: str, sizes: str = "") -> "DeviceLost":
        """`cause` is XLA's message. `sizes` is a sentence that is of use if memory ran out."""
        is_memory = any(sign in cause.lower() for sign in ("out of memory", "resource_exhausted"))
        remedy = (
            f"{sizes}Use a smaller batch with accumulate_grad_batches, precision='bf16-mixed', activation "
            "checkpointing, or XLAStrategy(sharding='fsdp') on several devices. Then resume"
        )
        return cls(
            f"A program failed on the device: {cause}\nIt may have been launched a step before this call. The tensors "
            f"that it was to compute or update have no values now. {remedy if is_memory else 'Resume'} from the last "
            "checkpoint with a new model."
        )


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


class Engine(ABC):
    """Gets tensors to a started device and back. Operators on them are torch's own, and may wait for `flush`."""

    device: torch.device

    def activated(
        self, debug: bool = False, on_host_read: Callable[[], None] | None = None
    ) -> AbstractContextManager[None]:
        """Put the process in the state that this device needs, and restore it afterwards."""
        return nullcontext()

    @abstractmethod
    def upload(self, tensors: Sequence[Tensor], layouts: Sequence[Layout] = ()) -> list[Tensor]:
        """Copy host tensors to the device, in one call where it can. One without a layout lies whole."""

    @abstractmethod
    def download(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copy device tensors to the host, in one call where it can.

        Raises DeviceLost, or once the IndexError or ValueError for bad data in earlier work, even if given no tensors.
        """

    @abstractmethod
    def flush(self) -> None:
        """Start the work that is waiting."""

    @abstractmethod
    def random_state(self) -> Tensor | None:
        """The state of the device's generator, or None if its seeds derive from torch's own."""

    @abstractmethod
    def set_random_state(self, state: Tensor | None) -> None:
        """With None, seeds that derive from torch's generator take its present state, as they do at each flush."""


class ReplayEngine(Engine):
    """Also runs functions of tensors as compiled programs: a whole step, a piece of one, or an update."""

    name: str
    """For the report."""
    runs_programs = True
    """False for one that only notes them, and so needs a step to be one program, or one trace."""
    is_lazy = True
    """Whether operators outside programs are gathered and compiled. Otherwise a step's program takes in all it can."""
    pieces_take_complex = True
    """Otherwise operations on complex tensors run between pieces, without being tried in one."""
    place_probes: tuple[Any, ...] = (
        torch_private.storage_id,
        Tensor.storage_offset,
        Tensor.is_contiguous,
    )
    """Functions of a part from `split`. One's answer changes when the part gets other memory, or is rearranged."""

    @abstractmethod
    def rehearse(self, function: TensorFunction, inputs: Sequence[Tensor]) -> Rehearsal:
        """Trace `function` on stand-ins for `inputs`. Raises HostRoundTrip, if it can from the operator at fault."""

    @abstractmethod
    def compile(
        self, function: TensorFunction, inputs: Sequence[Tensor], keep: Collection[int] = (), early: int = 0
    ) -> TensorFunction:
        """Compile `function` for tensors shaped like `inputs`, which are left as they are.

        Calling the result has the effect of calling `function`; it uploads host tensors that it is given. Inputs that
        change in place donate their buffers, except at the positions in `keep`. The host is likely to wait for the
        first `early` results, which an engine may have ready before the others.
        """

    @abstractmethod
    def placeholder(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Make a tensor without data, for a result that Python holds before its program has run."""

    @abstractmethod
    def fill(self, target: Tensor, value: Tensor) -> None:
        """Hand `value`'s data to `target` and its views, without a copy where it can."""

    @abstractmethod
    def new_compiles(self) -> list[float]:
        """The seconds that each compile since the last call took."""

    @abstractmethod
    def new_cpu_operators(self) -> dict[str, int]:
        """Count the operators that were computed on the host since the last call."""

    def fill_all(self, targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        for target, value in zip(targets, values, strict=True):
            self.fill(target, value)

    def arrangement(self) -> object:
        """It equals an earlier answer only if no tensor on the device has got other memory since, or another shape."""
        return object()

    def take_thread(self) -> None:
        """Say that this thread runs steps, as a Fabric loop may on another than the one that has started the run."""

    def compiles_on_this_thread(self) -> bool:
        return True

    def pool(self, inputs: Sequence[Tensor], buffers: Sequence[Tensor] = ()) -> None:
        """Say that the next program to be compiled will always get the parameters among `inputs`, and `buffers`."""

    def unpool(self, inputs: Sequence[Tensor]) -> None:
        """Say that a program is about to be compiled which may get other parameters at each call."""

    def stream_position(self) -> Tensor:
        """The state from which the next program draws its random numbers."""
        self.flush()  # Work that is waiting may draw some.
        return torch.get_rng_state()

    def set_stream_position(self, position: Tensor) -> None:
        torch.set_rng_state(position)
        self.set_random_state(None)

    def download_later(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Return a function that gives the host copies. Calling it should not wait for programs launched since."""
        return partial(self.download, tensors)

    def split(self, flat: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
        """Divide a vector into tensors that share its memory.

        They are detached, because Dynamo takes long to read a parameter whose gradient is a view to autograd.
        """
        parts = flat.split([shape.numel() for shape in shapes])
        return [part.view(shape).detach() for part, shape in zip(parts, shapes, strict=True)]

    def recomputed(self, region: Callable[..., Sequence[Any]], *args: Any, **options: Any) -> Sequence[Any]:
        """Within a program, call `region` so that the backward pass computes it again."""
        return checkpoint(region, *args, **{**options, "use_reentrant": False})

    def gathering(self, weights: Sequence[Tensor]) -> AbstractContextManager[None]:
        """Within a program, for the forward and backward pass. Each device may hold all of the small weights there."""
        return nullcontext()

    def combined(self, grads: Sequence[Tensor], parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        """Within a program, make gradients those of all devices, lying as their parameters do."""
        return grads

    def is_whole(self, tensor: Tensor) -> bool:
        """Whether each device holds all of the tensor."""
        return True


class MeshEngine(ReplayEngine):
    """Many devices, on one host or several, which appear as one."""

    splits_joined_rows = False
    """Whether a batch stays split where a reshape joins it to the dimension before it."""

    @abstractmethod
    def upload_parts(self, tensors: Sequence[Tensor], axis: str) -> list[Tensor] | None:
        """Make tensors that are split over `axis`, given this host's rows. None if its devices need other rows."""

    @abstractmethod
    def spread(self, tensor: Tensor, spec: Spec) -> Tensor:
        """Split a tensor, which may be on the devices already."""

    @abstractmethod
    def save_planner(self) -> Any:
        """For torch.distributed.checkpoint."""


def names_xla_device(value: object) -> bool:
    return isinstance(value, (str, torch.device)) and str(value).partition(":")[0] in XLA_DEVICE_TYPES
