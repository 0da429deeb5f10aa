"""Find and count XLA devices without claiming one."""

import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import psutil
import torch

from sparkgap.cluster.hosts import Hosts
from sparkgap.engines.base import Memory, MeshRuntime, Runtime, Spec
from sparkgap.engines.torch_xla import loader

_DTYPE_SWITCHES = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16", "XLA_USE_F16", "XLA_USE_FP16", "XLA_DOWNCAST_FP16")


class XLABackend:
    """Whichever PJRT device torch_xla selects."""

    name: ClassVar[str] = "xla"
    device_type: ClassVar[str] = "xla"

    def load(self) -> None:
        loader.load()

    def require(self) -> None:
        self.load()
        from sparkgap.engines.torch_xla import private

        if self.kind() == "TPU":
            if not private.chips.tpu_chips():
                raise RuntimeError(
                    "PJRT_DEVICE='TPU', but no TPU chip is attached to this host. "
                    "Unset PJRT_DEVICE to train on XLA's CPU backend."
                )
            if not private.chips.has_libtpu():
                raise RuntimeError("A TPU is attached, but libtpu is missing. Install sparkgap's `tpu` extra.")
        for name in _DTYPE_SWITCHES:
            if _is_on(name):
                raise RuntimeError(
                    f"{name}={os.environ[name]!r} makes torch_xla store float32 tensors in 16 bits without showing it. "
                    "Unset it, and pass Trainer(precision='bf16-true') or 'bf16-mixed'."
                )
        if _is_on("XLA_DISABLE_FUNCTIONALIZATION"):
            raise RuntimeError(
                f"XLA_DISABLE_FUNCTIONALIZATION={os.environ['XLA_DISABLE_FUNCTIONALIZATION']!r} changes how views "
                "follow their tensors, which sparkgap relies on. Unset it."
            )

    def require_single(self) -> None:
        self.require()
        from sparkgap.engines.torch_xla import private

        if private.runtime.is_spmd():
            raise RuntimeError(
                "This process uses torch_xla's SPMD mode, as XLAStrategy does, and in it one device cannot be "
                "addressed. Use XLAStrategy(split_batches=True), which keeps the batch size, or start a new process."
            )

    def require_mesh(self) -> None:
        self.require()
        from sparkgap.engines.torch_xla import private

        if private.chips.is_mode_fixed() and not private.runtime.is_spmd():
            raise RuntimeError(
                "This process has used a single XLA device, and torch_xla cannot change to all of them afterwards. "
                "Use XLAStrategy for the earlier run too, or start a new process (in a notebook, restart the kernel)."
            )

    def join_hosts(self) -> tuple[Hosts, int]:
        """Start the runtime in SPMD mode. Returns its hosts, and the number of devices on all of them."""
        self.require_mesh()
        from sparkgap.engines.torch_xla import cache, private

        if not private.chips.runtime_is_started():
            _drop_kaggles_presets()
            cache.use_persistent_cache()
        if not private.runtime.is_spmd():
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                private.runtime.use_spmd()
        return _hosts(), int(private.runtime.global_runtime_device_count())

    def start_mesh(self, mesh: Mapping[str, int], batch_spec: Callable[[Sequence[int]], Spec]) -> MeshRuntime:
        from sparkgap.engines.torch_xla.mesh import XLAMeshRuntime

        return XLAMeshRuntime(mesh, batch_spec)

    def count(self) -> int:
        try:
            self.load()
            return self._count()
        except Exception:  # `require` reports the cause to whoever asks for a device.
            return 0

    def _count(self) -> int:
        from sparkgap.engines.torch_xla import private

        if private.chips.runtime_is_started():
            return int(private.runtime.addressable_runtime_device_count())
        if self.kind() == "CPU":
            return int(os.environ.get("CPU_NUM_DEVICES") or 1)
        return private.chips.tpu_devices() if self.kind() == "TPU" else private.chips.plugin_devices()

    def kind(self) -> str:
        from sparkgap.engines.torch_xla import private

        return str(private.runtime.device_type())

    def is_chip(self) -> bool:
        return self.kind() != "CPU"

    def start(self, index: int) -> Runtime:
        self.require_single()
        from sparkgap.engines.torch_xla.engine import XLARuntime

        return XLARuntime(index)

    def memory(self, device: torch.device) -> Memory:
        self.require()
        import torch_xla.core.xla_model as xm

        with suppress(RuntimeError, KeyError):  # The CPU backend and some plug-ins keep no allocator statistics.
            info: Any = xm.get_memory_info(device)
            used, limit = info["bytes_used"], info["bytes_limit"]
            return Memory(used, info["peak_bytes_used"], limit - used, limit, of_host=False)
        return _host_memory()

    def compiles(self) -> int:
        from sparkgap.engines.torch_xla import private

        return private.graphs.compile_count()


class TPUBackend(XLABackend):
    """XLA on TPU chips, and on nothing else."""

    name = "tpu"

    def require(self) -> None:
        super().require()
        from sparkgap.engines.torch_xla import private

        if not private.chips.tpu_chips():
            raise RuntimeError("No TPU chip is attached to this host. Use XLAAccelerator to train without one.")
        if self.kind() != "TPU":
            raise RuntimeError(
                f"A TPU is attached, but torch_xla has selected PJRT_DEVICE={self.kind()!r}. "
                "Install sparkgap's `tpu` extra, which brings libtpu, and set PJRT_DEVICE=TPU."
            )

    def is_chip(self) -> bool:
        return True

    def _count(self) -> int:
        from sparkgap.engines.torch_xla import private

        return super()._count() if self.kind() == "TPU" else private.chips.tpu_devices()


@functools.cache
def _hosts() -> Hosts:
    from sparkgap.engines.torch_xla import private

    index, count = private.runtime.process_index(), private.runtime.process_count()
    return Hosts(index, count, private.chips.host_store() if count > 1 else None)


def _drop_kaggles_presets() -> None:
    """They describe a launch that is not ours, and make libtpu fail as it starts."""
    if os.environ.get("TPU_PROCESS_ADDRESSES") == "local":
        del os.environ["TPU_PROCESS_ADDRESSES"]
        os.environ.pop("CLOUD_TPU_TASK_ID", None)


def _is_on(name: str) -> bool:
    return os.environ.get(name, "").lower() not in ("", "0", "false")


def _host_memory() -> Memory:
    import resource

    host = psutil.virtual_memory()
    used = psutil.Process().memory_info().rss
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts it in KiB.
    return Memory(used, max(used, peak), host.available, host.total, of_host=True)
