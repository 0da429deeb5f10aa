"""What the XLA strategies of Trainer and Fabric have in common."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Literal

import torch
from typing_extensions import override

from sparkgap.engines.base import Runtime
from sparkgap.replay.session import Session
from sparkgap.report.record import Report
from sparkgap.report.watch import Watch

from .accelerator import XLAAccelerator
from .checkpoint_io import XLACheckpointIO, is_users_own
from .lightning_private import WrappingCheckpointIO
from .namespace import FOLDERS, CheckpointIO, FabricAccelerator, MisconfigurationException, rank_zero_info
from .precision import DevicePrecision
from .strategy import DeviceStrategy


class OnXLA(DeviceStrategy):
    """Holds the session in which steps are replayed, and the report."""

    accelerator_class = XLAAccelerator
    _precision_class: ClassVar[type[DevicePrecision]]
    _session: Session | None = None

    def __init__(self, debug: bool, replay: bool | Literal["require"], **others: Any) -> None:
        self.debug = debug
        self.replay = replay
        if not isinstance(replay, bool) and replay != "require":
            raise ValueError(f"replay={replay!r} is not valid. Pass True, False or 'require'.")
        self._report = Report()
        super().__init__(**others)

    def report(self) -> Report:
        """Say which steps were replayed and traced and why, what was compiled, and where the time went."""
        if self._session:
            self._session.watch.update()
        return copy.deepcopy(self._report)

    @override
    def _new_precision(self, name: str) -> Any:
        return self._precision_class(name)

    @override
    def _check_precision(self, plugin: Any) -> None:
        if not isinstance(plugin, self._precision_class):
            raise TypeError(
                f"{type(self).__name__} can only work with the `XLAPrecision` plugin, found {plugin!r}. "
                f"Pass precision=... beside the strategy, or use {self.exported_by[0]}.XLAPrecision."
            )

    @override
    def _check_checkpoint_io(self, io: CheckpointIO) -> None:
        if not (isinstance(io, XLACheckpointIO | WrappingCheckpointIO) or is_users_own(io)):
            raise TypeError(
                f"{type(self).__name__} can only work with the `XLACheckpointIO` plugin, found {io!r}. "
                f"Subclass {self.exported_by[0]}.XLACheckpointIO or TorchCheckpointIO, or use a wrapper such as "
                "AsyncCheckpointIO."
            )

    def _start_runtime(self) -> Runtime:
        raise NotImplementedError

    @override
    def _open(self) -> Runtime:
        runtime = self._start_runtime()
        watch = Watch(self._report, runtime, FOLDERS)
        watch.say = rank_zero_info
        self._cleanup.enter_context(runtime.activated(self.debug, watch.note_host_read))
        self._session = self._for_this_run("_session", Session(runtime, watch, self.replay))
        self._cleanup.callback(self._session.release)
        self._cleanup.callback(watch.update)
        return runtime

    def _started_session(self) -> Session:
        self._start()
        assert self._session
        return self._session

    @override
    def _on_host(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        with self._blaming("work for a checkpoint"):
            return super()._on_host(checkpoint)

    @contextmanager
    def _blaming(self, cause: str) -> Iterator[None]:
        """Name the cause of what the block compiles."""
        watch = self._session.watch if self._session else None
        if watch:
            watch.settle_between_steps()
        yield
        if watch:
            watch.settle(cause)

    def _expect_idle_tpu_warning(self) -> None:
        """Lightning recognises only its own accelerator, and is about to warn that the TPU is idle."""
        if XLAAccelerator.backend.kind() == "TPU":
            self._cleanup.enter_context(_hiding_idle_tpu_warning())


class OneXLADevice(OnXLA):
    """It comes before Lightning's `SingleDeviceStrategy` in the bases."""

    strategy_name = "single_xla"

    def __init__(
        self,
        device: int | str | torch.device | None = None,
        accelerator: FabricAccelerator | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision: Any = None,
        debug: bool = False,
        replay: bool | Literal["require"] = True,
    ) -> None:
        self._chosen_index = _parse_device(device)
        root = torch.device("xla", self._chosen_index or 0)
        super().__init__(debug, replay, accelerator=accelerator, io=checkpoint_io, precision=precision, device=root)
        XLAAccelerator.backend.require_single()
        if self._chosen_index is not None and self._chosen_index >= (count := XLAAccelerator.auto_device_count()):
            raise ValueError(f"device={device!r} cannot be used: this host has {count} XLA device(s), from index 0.")

    @property
    def parallel_devices(self) -> list[torch.device]:
        return []

    @parallel_devices.setter
    def parallel_devices(self, devices: list[torch.device]) -> None:
        index = devices[0].index if devices else 0
        if self._chosen_index is None:
            self._root_device = torch.device("xla", index)
            self._warn_of_idle_devices(len(devices), "XLA devices", "or use XLAStrategy")
        elif index not in (0, self._chosen_index):
            raise MisconfigurationException(
                f"The strategy has device={self._chosen_index}, which contradicts devices=[{index}]. Pass only one."
            )
        self._expect_idle_tpu_warning()

    @override
    def _start_runtime(self) -> Runtime:
        backend = self.accelerator.backend
        runtime = backend.start(self._root_device.index)
        rank_zero_info(f"sparkgap: using {runtime.device} ({backend.kind()}), 1 of {backend.count()} XLA device(s)")
        return runtime


def _parse_device(device: Any) -> int | None:
    parsed = device
    if isinstance(device, str):
        try:
            parsed = int(device) if device.strip().isdecimal() else torch.device(device.strip())
        except RuntimeError:
            parsed = device
    if isinstance(parsed, torch.device) and parsed.type == "xla":
        return parsed.index
    if parsed is None or (type(parsed) is int and parsed >= 0):
        return parsed
    raise ValueError(f"device={device!r} is not an XLA device. Pass an index such as 0, or 'xla:0'.")


@contextmanager
def _hiding_idle_tpu_warning() -> Iterator[None]:
    warnings.filterwarnings("ignore", message="TPU available but not used")
    entry = warnings.filters[0]
    try:
        yield
    finally:
        if entry in warnings.filters:
            warnings.filters.remove(entry)  # type: ignore[attr-defined]
