"""What all strategies have in common, on any device and for Trainer or Fabric."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from torch.nn import Module

from sparkgap.engines.base import Device
from sparkgap.state import agreement, placement

from . import lightning_private
from .accelerator import DeviceAccelerator
from .checkpoint_io import XLACheckpointIO, for_path, on_host
from .lightning_private import WrappingCheckpointIO
from .mixing import NamesItsImport
from .namespace import CheckpointIO, MisconfigurationException, rank_zero_warn

_T = TypeVar("_T")


class DeviceStrategy(NamesItsImport):
    """Holds the plug-ins and the started device. It comes before Lightning's strategy in the bases.

    A Trainer or Fabric ignores `precision=` and `devices=` if the strategy seems to hold its own. So that those of
    the next one count too, what one of them chose is kept out of its sight.
    """

    strategy_name: str
    accelerator_class: ClassVar[type[DeviceAccelerator]]
    starts_processes: ClassVar[bool] = False
    _precision_attribute: ClassVar[str]
    _device: Device | None = None

    def __init__(self, accelerator: Any, io: CheckpointIO | None, precision: Any, **for_lightning: Any) -> None:
        self._cleanup = ExitStack()
        self._of_this_run: set[str] = set()
        self._default_checkpoint_io = XLACheckpointIO()
        self.accelerator = accelerator or self.accelerator_class()
        self.accelerator_class.backend.require()
        self._flag_precision = self._new_precision("32-true")
        super().__init__(**{"accelerator": self._accelerator, self._precision_attribute: precision, **for_lightning})
        self.checkpoint_io = io

    @classmethod
    def names(cls) -> dict[str, dict[str, Any]]:
        """The values of `strategy=` that mean this class beside its accelerator, each with the arguments it implies."""
        return {cls.strategy_name: {}}

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        for name, arguments in cls.names().items():
            if not name.startswith("ddp"):  # Those stay Lightning's, for other accelerators.
                strategy_registry.register(name, cls, description=cls.__name__, override=True, **arguments)

    @property
    def accelerator(self) -> Any:
        return self._accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        if not isinstance(accelerator, self.accelerator_class):
            raise TypeError(
                f"{type(self).__name__} cannot run on {type(accelerator).__module__}.{type(accelerator).__name__}. "
                f"Leave the accelerator out, or pass {self.exported_by[0]}.{self.accelerator_class.__name__}()."
            )
        self._accelerator: Any = accelerator

    @property
    def checkpoint_io(self) -> CheckpointIO:
        return self._checkpoint_io or self._default_checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO | None) -> None:
        if io is not None:
            self._check_checkpoint_io(io)
        inner = io
        while isinstance(inner, WrappingCheckpointIO):
            if inner.checkpoint_io is None:
                inner.checkpoint_io = self._default_checkpoint_io
            inner = inner.checkpoint_io
        self._checkpoint_io: CheckpointIO | None = io

    def __getstate__(self) -> dict[str, Any]:
        state = getattr(super(), "__getstate__", lambda: vars(self))()
        return {**state, **dict.fromkeys(self._of_this_run), "_cleanup": ExitStack()}

    def _new_precision(self, name: str) -> Any:
        raise NotImplementedError

    def _check_precision(self, plugin: Any) -> None:
        raise NotImplementedError

    def _check_checkpoint_io(self, io: CheckpointIO) -> None:
        """Any will do, since it is given tensors of the host."""

    def _precision_to_hold(self, plugin: Any, held: Any) -> Any:
        """Take the plug-in that a setter was given. One that stands for `precision=...` becomes `_flag_precision`."""
        flag = lightning_private.precision_flag(held)
        if flag and not held:
            self._flag_precision = self._new_precision(flag)
            return None
        if flag and flag not in ("32-true", held.precision):
            raise MisconfigurationException(
                f"The strategy has precision {held.precision!r}, which contradicts precision={flag!r}. Pass only one."
            )
        if plugin is not None:
            self._check_precision(plugin)
        return plugin

    def _warn_of_idle_devices(self, count: int, kind: str, alternative: str) -> None:
        if count > 1:
            rank_zero_warn(
                f"Only {self.root_device} of the {count} {kind} will be used, so the global batch is "  # type: ignore[attr-defined]
                f"one loader batch, not {count}. Pass devices=1, {alternative}."
            )

    def _open(self) -> Device:
        """Start the device, and leave on `_cleanup` what undoes that."""
        raise NotImplementedError

    def _start(self) -> Device:
        return self._device or self._for_this_run("_device", self._open())

    def _place(self, module: Module) -> None:
        placement.to_device(module, self._start())

    def _last_device(self) -> Device | None:
        """The device whose generator a checkpoint after teardown should hold."""
        return None

    def _stop(self) -> None:
        for name in self._of_this_run:
            setattr(self, name, None)
        self._cleanup.close()

    def _for_this_run(self, name: str, value: _T) -> _T:
        """Set an attribute that is None after teardown and in a pickle."""
        self._of_this_run.add(name)
        setattr(self, name, value)
        return value

    def _of_all_ranks(self, value: _T) -> list[_T]:
        return [value]

    def remove_checkpoint(self, filepath: str | Path) -> None:
        if self.is_global_zero:  # type: ignore[attr-defined]
            for_path(self.checkpoint_io, filepath).remove_checkpoint(filepath)

    def _read(self, path: str | Path, weights_only: bool | None) -> dict[str, Any]:
        return for_path(self.checkpoint_io, path).load_checkpoint(path, weights_only=weights_only)

    def _write(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any) -> None:
        checkpoint = self._on_host(checkpoint)
        write = partial(self.checkpoint_io.save_checkpoint, checkpoint, path, storage_options=storage_options)
        agreement.together(self._of_all_ranks, write if self.is_global_zero else lambda: None)  # type: ignore[attr-defined]

    def _on_host(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """A wrapper may write from another thread, by when the device's tensors have changed."""
        if self._device is None:
            return on_host(checkpoint)
        self._device.cut()
        return placement.host_copy(checkpoint, self._device.download)
