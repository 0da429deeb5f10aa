"""Find, count and start JAX's devices. `loader.load` comes before the import of this."""

import glob
import os
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from importlib import import_module, metadata, util
from typing import Any

import jax
import torch

from sparkgap.cluster import libtpu
from sparkgap.cluster.hosts import Hosts
from sparkgap.core import torch_device
from sparkgap.engines.base import Memory, MeshEngine, ReplayEngine
from sparkgap.engines.exported import Held
from sparkgap.engines.jax import cache, pods, private, target, tensors

_ALIASES = {"GPU": "CUDA"}


def require() -> None:
    """Raise an error that names the fix, unless a device can be started."""
    if owner := _rival():
        raise RuntimeError(
            f"torch has room for one added device in a process, and {owner!r} has taken it, so the JAX engine cannot "
            "start. Set TORCH_DEVICE_BACKEND_AUTOLOAD=0 before Python starts, or use that device's own strategy."
        )
    if kind() == "TPU" and not chips():
        raise RuntimeError(
            f"{_selection()}, but no TPU chip is attached to this host. "
            "Unset PJRT_DEVICE and JAX_PLATFORMS to train on XLA's CPU backend."
        )
    if kind() == "TPU" and not util.find_spec("libtpu"):
        raise RuntimeError("A TPU is attached, but libtpu is missing. Install sparkgap's `jax-tpu` extra.")


def _rival() -> str | None:
    """On a TPU host, torch_tpu takes the place as torch is imported. The chips then count as its own."""
    return None if (owner := torch_device.taken_by()) == tensors.NAME else owner


def require_tpu_selected() -> None:
    if kind() != "TPU":
        cause = _selection() or "libtpu is missing"
        raise RuntimeError(
            f"A TPU is attached, but {cause}, so JAX has selected {kind()!r}. "
            "Install sparkgap's `jax-tpu` extra, which brings libtpu, and unset PJRT_DEVICE and JAX_PLATFORMS."
        )


def require_single() -> None:
    """One process may use one device and all of them, in any order."""


require_mesh = require_single


def kind() -> str:
    """The selected platform, such as "TPU" or "CPU"."""
    if chosen := (os.environ.get("PJRT_DEVICE") or jax.config.jax_platforms or "").partition(",")[0].upper():
        return _ALIASES.get(chosen, chosen)
    if chips() and util.find_spec("libtpu"):
        return "TPU"
    has_plugin = any("cuda" in entry.name for entry in metadata.entry_points(group="jax_plugins"))
    return "CUDA" if has_plugin and private.has_nvidia_gpu() else "CPU"


def _selection() -> str:
    if os.environ.get("PJRT_DEVICE"):
        return f"PJRT_DEVICE={os.environ['PJRT_DEVICE']!r}"
    return f"JAX_PLATFORMS={jax.config.jax_platforms!r}" if jax.config.jax_platforms else ""


def chips() -> int:
    """Count the TPU chips that this process may use, whichever platform is selected."""
    return len(libtpu.visible_chips(private.tpu_chips()[0]))


def tpu_count() -> int:
    return 0 if _rival() else chips() * private.tpu_chips()[1]


def count() -> int:
    """Count this host's devices of the selected platform, and claim none."""
    if _rival() or (kind() == "TPU" and not chips()):
        return 0
    if private.has_started():
        return len(_local())
    if kind() == "CPU":
        forced = re.search(r"--xla_force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
        return max(jax.config.jax_num_cpu_devices, 0) or (int(forced[1]) if forced else 1)
    if kind() == "CUDA":
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        return len(glob.glob("/dev/nvidia[0-9]*") if listed is None else listed.replace(",", " ").split())
    return tpu_count() if kind() == "TPU" else 1


def device(index: int) -> torch.device:
    require()
    import_module("sparkgap.engines.jax.registration").register()
    return tensors.device()


def memory(device: torch.device) -> Memory | None:
    """None on the CPU backend, and with some plug-ins."""
    running = [each for each in _local() if each in getattr(getattr(target, "current", None), "devices", ())]
    figures = (_local()[device.index] if device.index else (running or _local())[0]).memory_stats() or {}
    if not figures.get("bytes_limit"):
        return None
    used, limit = figures["bytes_in_use"], figures["bytes_limit"]
    return Memory(used, figures.get("peak_bytes_in_use", used), limit - used, limit, of_host=False)


def compiles() -> int:
    return len(cache.compile_times)


def label(name: str) -> AbstractContextManager[None]:
    return jax.profiler.TraceAnnotation(name)


def recording(folder: str) -> AbstractContextManager[None]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # A compile alone has more Python calls than a trace has room for.
    return jax.profiler.trace(folder, profiler_options=options)


def start(index: int) -> ReplayEngine:
    if index >= len(local := _local()):
        raise RuntimeError(
            f"XLA device {index} does not exist: the runtime gave this process {len(local)} device(s). "
            f"Pass an index up to {len(local) - 1}."
        )
    return _engines("engine").JaxEngine(target.Target([local[index]]))


def join_hosts() -> tuple[Hosts, int]:
    """Start the runtime on all hosts. Returns those, and the number of devices on all of them."""
    if not private.has_started():
        libtpu.drop_kaggles_presets()
    return pods.join(kind()), len(jax.devices(kind().lower()))


def start_mesh(mesh: Mapping[str, int]) -> MeshEngine:
    return _engines("mesh").JaxMeshEngine(jax.devices(kind().lower()), mesh)


def start_dry(mesh: Mapping[str, int], held: Callable[[], list[Held]], with_values: bool) -> ReplayEngine:
    return _engines("dry").DryEngine(_local()[0], mesh, held, with_values)


def _local() -> list[Any]:
    return jax.local_devices(backend=kind().lower())


def _engines(name: str) -> Any:
    """Counting devices, which every Trainer does after `register()`, need not load the lowerings."""
    device(0)
    return import_module(f"sparkgap.engines.jax.{name}")
