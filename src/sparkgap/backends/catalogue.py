"""The one list of devices. Registration, `auto_strategy()` and the commands derive from it. It loads without torch."""

import functools
import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sparkgap.backends.base import Backend

DEVICES = {
    "tpu": "sparkgap.backends.xla:TPUBackend",
    "torch_tpu": "sparkgap.backends.torch_tpu:TorchTPUBackend",
    "hpu": "sparkgap.backends.hpu:HPUBackend",
    "xla": "sparkgap.backends.xla:XLABackend",
}
"""The backend for each value of `accelerator=`, in order of preference."""
ALIASES = {"jax": "xla"}
"""Libraries pass on the type of a Trainer's device as `accelerator=`."""
meaning_of_auto = "auto"
"""What `accelerator="auto"` stands for after `register()`. `sparkgap run` sets it."""


@functools.cache
def backend(name: str) -> "Backend":
    return pkgutil.resolve_name(DEVICES[name])()


def backends() -> list["Backend"]:
    return [backend(name) for name in DEVICES]


def attached_chip() -> str | None:
    """Name the best chip on this host. XLA's CPU backend is no chip."""
    return next((each.name for each in backends() if each.count() and each.is_automatic()), None)
