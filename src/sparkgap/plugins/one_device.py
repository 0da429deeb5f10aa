"""What the single-device strategies of Trainer and Fabric have in common."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar, Literal

import torch
from typing_extensions import Self

from sparkgap.backends.base import Runtime
from sparkgap.replay.report import Report
from sparkgap.replay.runner import Session, check_mode
from sparkgap.replay.watch import Watch

from . import lightning_private, placement
from .accelerator import ACCELERATORS, XLAAccelerator, attached_chip
from .checkpoint_io import XLACheckpointIO
from .lightning_private import WrappingCheckpointIO
from .mixing import NamesItsImport
from .namespace import (
    FOLDERS,
    CheckpointIO,
    FabricAccelerator,
    MisconfigurationException,
    rank_zero_info,
    rank_zero_warn,
)
from .precision import DevicePrecision


class OneDevice(NamesItsImport):
    """Holds the choices and the started device. It comes before Lightning's `SingleDeviceStrategy` in the bases.

    A Trainer or Fabric ignores `precision=` and `devices=` if the strategy seems to hold its own. So that those of
    the next one count too, what one of them chose is kept out of its sight.
    """

    strategy_name = "single_xla"
    _precision_class: ClassVar[type[DevicePrecision]]

    def __init__(
        self,
        device: int | str | torch.device | None = None,
        accelerator: FabricAccelerator | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision: Any = None,
        debug: bool = False,
        replay: bool | Literal["require"] = True,
    ) -> None:
        self.debug = debug
        self.replay = check_mode(replay)
        self._chosen_index = _parse_device(device)
        self._flag_precision: Any = self._precision_class()
        self._default_checkpoint_io = XLACheckpointIO()
        self._report = Report()
        self._session: Session | None = None
        self._cleanup = ExitStack()
        self.accelerator = accelerator or XLAAccelerator()
        XLAAccelerator.backend.require()
        if self._chosen_index is not None and self._chosen_index >= (count := XLAAccelerator.auto_device_count()):
            raise ValueError(f"device={device!r} cannot be used: this host has {count} XLA device(s), from index 0.")
        root_device = torch.device("xla", self._chosen_index or 0)
        super().__init__(root_device, self._accelerator, None, precision)  # type: ignore[call-arg]
        self.checkpoint_io = checkpoint_io

    def report(self) -> Report:
        """Say which steps were replayed and traced and why, what was compiled, and where the time went."""
        if self._session:
            self._session.watch.update()
        return copy.deepcopy(self._report)

    @classmethod
    def _for_attached_chip(cls) -> Self | None:
        chip = attached_chip()
        return cls(accelerator=ACCELERATORS[chip]()) if chip else None

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register(cls.strategy_name, cls, description=cls.__name__, override=True)

    @property
    def accelerator(self) -> Any:
        return self._accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        if not isinstance(accelerator, XLAAccelerator):
            module = self.exported_by[0]
            raise TypeError(
                f"{type(self).__name__} cannot run on {type(accelerator).__module__}.{type(accelerator).__name__}. "
                f"Leave the accelerator out, or pass {module}.XLAAccelerator() or {module}.TPUAccelerator()."
            )
        self._accelerator: Any = accelerator

    @property
    def parallel_devices(self) -> list[torch.device]:
        return []

    @parallel_devices.setter
    def parallel_devices(self, devices: list[torch.device]) -> None:
        index = devices[0].index if devices else 0
        if self._chosen_index is None:
            self._root_device = torch.device("xla", index)
            if len(devices) > 1:
                rank_zero_warn(
                    f"Only {self._root_device} of the {len(devices)} XLA devices will be used, so the global batch is "
                    f"one loader batch, not {len(devices)}. Pass devices=1, or one index such as devices=[1]."
                )
        elif index not in (0, self._chosen_index):
            raise MisconfigurationException(
                f"The strategy has device={self._chosen_index}, which contradicts devices=[{index}]. Pass only one."
            )
        if XLAAccelerator.backend.kind() == "TPU":
            # Lightning recognises only its own accelerator, and is about to warn that the TPU is idle.
            self._cleanup.enter_context(_hiding_idle_tpu_warning())

    @property
    def checkpoint_io(self) -> CheckpointIO:
        return self._checkpoint_io or self._default_checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO | None) -> None:
        if io is not None and not isinstance(io, XLACheckpointIO | WrappingCheckpointIO):
            raise TypeError(
                f"{type(self).__name__} can only work with the `XLACheckpointIO` plugin, found {io!r}. "
                f"Subclass {self.exported_by[0]}.XLACheckpointIO, or use a wrapper such as AsyncCheckpointIO."
            )
        inner = io
        while isinstance(inner, WrappingCheckpointIO):
            if inner.checkpoint_io is None:
                inner.checkpoint_io = self._default_checkpoint_io
            inner = inner.checkpoint_io
        self._checkpoint_io: CheckpointIO | None = io

    def __getstate__(self) -> dict[str, Any]:
        state = getattr(super(), "__getstate__", lambda: vars(self))()
        return {**state, "_session": None, "_steps": None, "_evaluations": {}, "_cleanup": ExitStack()}

    def _precision_to_hold(self, plugin: Any, held: Any) -> Any:
        """Take the plug-in that a setter was given. One that stands for `precision=...` becomes `_flag_precision`."""
        flag = lightning_private.precision_flag(held)
        if flag and not held:
            self._flag_precision = self._precision_class(flag)
            return None
        if flag and flag not in ("32-true", held.precision):
            raise MisconfigurationException(
                f"The strategy has precision {held.precision!r}, which contradicts precision={flag!r}. Pass only one."
            )
        if plugin is not None and not isinstance(plugin, self._precision_class):
            raise TypeError(
                f"{type(self).__name__} can only work with the `XLAPrecision` plugin, found {plugin!r}. "
                f"Pass precision=... beside the strategy, or use {self.exported_by[0]}.XLAPrecision."
            )
        return plugin

    @property
    def _runtime(self) -> Runtime | None:
        return self._session.runtime if self._session else None

    def _start(self) -> Session:
        if self._session is None:
            backend = self.accelerator.backend
            runtime = backend.start(self._root_device.index)
            watch = Watch(self._report, runtime, FOLDERS)
            self._cleanup.enter_context(runtime.activated(self.debug, watch.note_host_read))
            self._session = Session(runtime, watch, self.replay)
            self._cleanup.callback(self._session.release)
            self._cleanup.callback(watch.update)
            rank_zero_info(f"sparkgap: using {runtime.device} ({backend.kind()}), 1 of {backend.count()} XLA device(s)")
        return self._session

    def _stop(self) -> None:
        self._session = None
        self._cleanup.close()

    def _on_host(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """A wrapper may write from another thread, by when the device's buffers have been donated."""
        if self._session is None:
            return checkpoint
        self._session.runtime.cut()
        self._session.watch.settle_between_steps()
        checkpoint = placement.host_copy(checkpoint, self._session.runtime.download)
        self._session.watch.settle("work for a checkpoint")
        return checkpoint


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
