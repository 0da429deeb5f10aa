"""Find, count and start torch_xla's devices. `loader.load` comes before the import of this."""

import functools
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TypeVar

import torch
import torch_xla.core.xla_model as xm
from torch_xla.debug import profiler

from sparkgap.cluster import libtpu
from sparkgap.cluster.hosts import Hosts
from sparkgap.engines.base import Memory, MeshEngine, ReplayEngine
from sparkgap.engines.torch_xla import cache, private
from sparkgap.engines.torch_xla.dry import DryEngine
from sparkgap.engines.torch_xla.engine import XLAEngine
from sparkgap.engines.torch_xla.mesh import XLAMeshEngine

_R = TypeVar("_R", bound=ReplayEngine)
_HALVES_FLOATS = (
    "makes torch_xla store float32 tensors in 16 bits without showing it. "
    "Unset it, and pass Trainer(precision='bf16-true') or 'bf16-mixed'."
)
_REFUSED_SWITCHES = {
    **dict.fromkeys(
        ("XLA_USE_BF16", "XLA_DOWNCAST_BF16", "XLA_USE_F16", "XLA_USE_FP16", "XLA_DOWNCAST_FP16"), _HALVES_FLOATS
    ),
    "XLA_USE_32BIT_LONG": "makes torch_xla store int64 tensors in 32 bits without showing it. Unset it.",
    "XLA_DISABLE_FUNCTIONALIZATION": "changes how views follow their tensors, which sparkgap relies on. Unset it.",
}


def require() -> None:
    """Raise an error that names the fix, unless a device can be started and will compute as the CPU does."""
    if kind() == "TPU":
        if not chips():
            raise RuntimeError(
                "PJRT_DEVICE='TPU', but no TPU chip is attached to this host. "
                "Unset PJRT_DEVICE to train on XLA's CPU backend."
            )
        if not private.chips.has_libtpu():
            raise RuntimeError("A TPU is attached, but libtpu is missing. Install sparkgap's `tpu` extra.")
    for name, effect in _REFUSED_SWITCHES.items():
        if os.environ.get(name, "").lower() not in ("", "0", "false"):
            raise RuntimeError(f"{name}={os.environ[name]!r} {effect}")


def require_tpu_selected() -> None:
    if kind() != "TPU":
        raise RuntimeError(
            f"A TPU is attached, but torch_xla has selected PJRT_DEVICE={kind()!r}. "
            "Install sparkgap's `tpu` extra, which brings libtpu, and set PJRT_DEVICE=TPU."
        )


def require_single() -> None:
    if private.runtime.is_spmd():
        raise RuntimeError(
            "This process uses torch_xla's SPMD mode, as XLAStrategy does, and in it one device cannot be "
            "addressed. Use XLAStrategy(split_batches=True), which keeps the batch size, or start a new process."
        )


def require_mesh() -> None:
    if private.chips.is_mode_fixed() and not private.runtime.is_spmd():
        raise RuntimeError(
            "This process has used a single XLA device, and torch_xla cannot change to all of them afterwards. "
            "Use XLAStrategy for the earlier run too, or start a new process (in a notebook, restart the kernel)."
        )


def kind() -> str:
    """The selected platform, such as "TPU" or "CPU"."""
    return str(private.runtime.device_type())


def chips() -> int:
    """Count the TPU chips that this process may use, whichever platform is selected."""
    return len(libtpu.visible_chips(private.chips.tpu_chips()))


def tpu_count() -> int:
    """Count the devices of those chips."""
    return chips() and chips() * private.chips.devices_per_chip()


def count() -> int:
    """Count this host's devices of the selected platform, and claim none."""
    if private.chips.runtime_is_started():
        return int(private.runtime.addressable_runtime_device_count())
    if kind() == "CPU":
        return int(os.environ.get("CPU_NUM_DEVICES") or 1)
    return tpu_count() if kind() == "TPU" else private.chips.plugin_devices()


def device(index: int) -> torch.device:
    return torch.device("xla", index)


def memory(device: torch.device) -> Memory | None:
    """None on the CPU backend, with some plug-ins, and in SPMD mode, where torch_xla has no figures."""
    with suppress(RuntimeError, KeyError):
        info: Any = xm.get_memory_info(device)
        used, limit = info["bytes_used"], info["bytes_limit"]
        return Memory(used, info["peak_bytes_used"], limit - used, limit, of_host=False)
    return None


def compiles() -> int:
    return private.graphs.compile_count()


def label(name: str) -> AbstractContextManager[None]:
    return private.graphs.trace_span(name)


@contextmanager
def recording(folder: str) -> Iterator[None]:
    profiler.start_trace(folder)
    try:
        yield
    finally:
        profiler.stop_trace()


def start(index: int) -> ReplayEngine:
    return _with_exact_scatter(XLAEngine(index))


def join_hosts() -> tuple[Hosts, int]:
    """Start the runtime in SPMD mode. Returns its hosts, and the number of devices on all of them."""
    if not private.chips.runtime_is_started():
        libtpu.drop_kaggles_presets()
        cache.use_persistent_cache()
    if not private.runtime.is_spmd():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            private.runtime.use_spmd()
    return _hosts(), int(private.runtime.global_runtime_device_count())


def start_mesh(mesh: Mapping[str, int]) -> MeshEngine:
    # Devices are numbered across the slice, and only its own host knows where each one is.
    return _with_exact_scatter(XLAMeshEngine(mesh, _hosts().gather(private.chips.own_ordinals())))


def _with_exact_scatter(engine: _R) -> _R:
    if kind() == "TPU" and not private.chips.keep_scatter_sparse(engine.device):
        raise RuntimeError(
            "This process has run a scatter on the TPU before sparkgap started it, so torch_xla keeps to its dense "
            "form, which adds up values at repeated indices and gets scatter_reduce wrong. "
            "Set XLA_DENSE_SCATTER_FACTOR=0 before Python starts (in a notebook, restart the kernel)."
        )
    return engine


start_dry = DryEngine


@functools.cache
def _hosts() -> Hosts:
    index, hosts = private.runtime.process_index(), private.runtime.process_count()
    return Hosts(index, hosts, private.chips.host_store() if hosts > 1 else None)
