"""Precision through real dtypes and autocast, with no process-wide switch."""

from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch
from torch.nn import Module
from typing_extensions import override

from sparkgap.backends import catalogue

from .namespace import FabricPrecision, HalfPrecision

_SUPPORTED = ("32-true", "bf16-true", "bf16-mixed")
_ALIASES = {"32": "32-true", "bf16": "bf16-mixed"}
_NEAREST = {"16-true": "bf16-true", "64-true": "32-true", "64": "32-true"}


def supported(precision: str | int, device_type: str) -> Any:
    """Return the precision's full name, or refuse it."""
    name = _ALIASES.get(str(precision), str(precision))
    if name not in _SUPPORTED:
        nearest = _NEAREST.get(name, "bf16-mixed")
        raise ValueError(
            f"precision={precision!r} is not supported on {device_type.upper()} devices. The nearest is {nearest!r}; "
            f"the choices are {', '.join(map(repr, _SUPPORTED))}."
        )
    return name


def for_flag(strategy: Any, name: str) -> Any:
    """The plug-in that `precision=name` means for a strategy."""
    if strategy._precision_class:
        return strategy._precision_class(name)
    device_type, plugins = strategy.accelerator.backend.device_type, strategy._plugins
    name = supported(name, device_type)
    if name == "bf16-mixed":
        return plugins.MixedPrecision(name, device_type)
    return plugins.HalfPrecision(name) if name == "bf16-true" else plugins.Precision()


def check(strategy: Any, plugin: Any) -> None:
    """Refuse a plug-in that a strategy cannot work with."""
    name, device_type = type(strategy).__name__, strategy.accelerator.backend.device_type
    if strategy._precision_class:
        if not isinstance(plugin, strategy._precision_class):
            raise TypeError(
                f"{name} can only work with the `XLAPrecision` plugin, found {plugin!r}. "
                f"Pass precision=... beside the strategy, or use {strategy.exported_by[0]}.XLAPrecision."
            )
    elif isinstance(plugin, strategy._plugins.MixedPrecision) and plugin.device != device_type:
        raise TypeError(
            f"{name} was given MixedPrecision for {plugin.device!r}, which would leave {device_type!r} tensors in "
            "float32. Pass precision='bf16-mixed' beside the strategy."
        )
    elif strategy.replay and getattr(plugin, "scaler", None) is not None:
        raise TypeError(
            f"{name} cannot replay steps under a gradient scaler. Pass precision='bf16-mixed', which needs none, or "
            "replay=False."
        )
    elif type(plugin).__name__ == "XLAPrecision":
        raise TypeError(f"{name} cannot use XLAPrecision. Pass precision=... beside the strategy.")


class DevicePrecision(FabricPrecision):
    """What the XLA precision plug-ins of Trainer and Fabric have in common."""

    _backend: ClassVar[Any] = catalogue.backend("xla")

    def __init__(self, precision: str | int = "32-true") -> None:
        self.precision = name = supported(precision, "xla")
        self._dtypes = HalfPrecision("bf16-true") if name == "bf16-true" else FabricPrecision()

    @override
    def convert_module(self, module: Module) -> Module:
        return self._dtypes.convert_module(module)

    @override
    def convert_input(self, data: Any) -> Any:
        return self._dtypes.convert_input(data)

    @override
    def tensor_init_context(self) -> AbstractContextManager[Any]:
        return self._dtypes.tensor_init_context()

    @override
    def module_init_context(self) -> AbstractContextManager[Any]:
        return self._dtypes.module_init_context()

    @override
    def forward_context(self) -> AbstractContextManager[Any]:
        if self.precision != "bf16-mixed":
            return self._dtypes.forward_context()
        # Autocast's cache would keep a weight's cast across an update in manual optimization.
        return torch.autocast(self._backend.tensor_type(), torch.bfloat16, cache_enabled=False)
