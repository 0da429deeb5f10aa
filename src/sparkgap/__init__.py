"""Correct and fast PyTorch Lightning training on XLA devices, Intel Gaudi and TorchTPU."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sparkgap.dry_run.call import preflight
    from sparkgap.padding import PadToBuckets
    from sparkgap.plugins.accelerator import HPUAccelerator, TorchTPUAccelerator, TPUAccelerator, XLAAccelerator
    from sparkgap.plugins.checkpoint_io import XLACheckpointIO
    from sparkgap.plugins.profiler import XLAProfiler
    from sparkgap.plugins.trainer.choices import auto_strategy
    from sparkgap.plugins.trainer.eager import (
        HPUDDPStrategy,
        HPUFSDPStrategy,
        SingleHPUStrategy,
        SingleTorchTPUStrategy,
        TorchTPUDDPStrategy,
        TorchTPUFSDPStrategy,
    )
    from sparkgap.plugins.trainer.precision import XLAPrecision
    from sparkgap.plugins.trainer.xla import SingleDeviceXLAStrategy, XLAStrategy

__all__ = [
    "HPUAccelerator",
    "HPUDDPStrategy",
    "HPUFSDPStrategy",
    "PadToBuckets",
    "SingleDeviceXLAStrategy",
    "SingleHPUStrategy",
    "SingleTorchTPUStrategy",
    "TPUAccelerator",
    "TorchTPUAccelerator",
    "TorchTPUDDPStrategy",
    "TorchTPUFSDPStrategy",
    "XLAAccelerator",
    "XLACheckpointIO",
    "XLAPrecision",
    "XLAProfiler",
    "XLAStrategy",
    "auto_strategy",
    "preflight",
    "register",
]

_HOMES = {
    "XLAStrategy": "{front_end}.xla",
    "Strategy": "{front_end}.eager",
    "Accelerator": "{plugins}.accelerator",
    "XLACheckpointIO": "{plugins}.checkpoint_io",
    "XLAPrecision": "{front_end}.precision",
    "XLAProfiler": "{plugins}.profiler",
    "PadToBuckets": "sparkgap.padding",
    "auto_strategy": "{front_end}.choices",
    "preflight": "sparkgap.dry_run.call",
    "register": "sparkgap",
    "replay": "{front_end}.replayed",
}
"""The module that defines a public name, by how the name ends."""
_is_registered = False


def register() -> None:
    """From now on, `accelerator="xla"`, `"tpu"`, `"hpu"` and `"torch_tpu"` name sparkgap's classes.

    `accelerator="auto"` picks a chip that is present. This holds for Trainer and Fabric in each of Lightning's
    packages, whether it has been imported yet or not. Calling it again changes nothing.
    """
    global _is_registered
    if _is_registered:
        return
    _is_registered = True
    from wrapt import register_post_import_hook as when_imported

    when_imported(lambda _: import_module("sparkgap.plugins.install").install(), "lightning")
    when_imported(lambda _: import_module("sparkgap.standalone.plugins.install").install(), "pytorch_lightning")
    when_imported(lambda _: import_module("pytorch_lightning"), "lightning_fabric")


def _lazily(scope: dict[str, Any], front_end: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return `__getattr__` and `__dir__` for a module of public names. Lightning takes seconds to import."""

    def get(name: str) -> Any:
        if name not in scope["__all__"]:
            raise AttributeError(f"module {scope['__name__']!r} has no attribute {name!r}")
        home = next(home for end, home in _HOMES.items() if name.endswith(end))
        return getattr(import_module(home.format(front_end=front_end, plugins=front_end.rpartition(".")[0])), name)

    return get, lambda: sorted({*scope, *scope["__all__"]})


__getattr__, __dir__ = _lazily(globals(), "sparkgap.plugins.trainer")
