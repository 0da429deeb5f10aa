"""The private names with which a device is added to torch from Python. They need torch 2.10 or newer."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils import backend_registration

from sparkgap.core import torch_files, torch_guard, torch_operators
from sparkgap.core.threads import is_main_thread

KEY = "PrivateUse1"
_UNNAMED = "privateuseone"
_UNMAPPED, _used = 2**61, 0
_C: Any = torch._C
_set = torch_operators.on_cpu_kernel(torch.ops.aten.set_.source_Storage_storage_offset)
_swap_memory = getattr(UntypedStorage, "_swap_data_ptr_", None)
"""It goes past the dispatcher, and so is much faster than `_set`. Older versions of torch lack it."""


def taken_by() -> str | None:
    """torch has room for one such device in a process."""
    name = str(_C._get_privateuse1_backend_name())
    return None if name == _UNNAMED else name


def add(name: str, module: Any) -> None:
    """Add a device for good. `module` becomes `torch.<name>`."""
    registration: Any = backend_registration
    registration._setup_privateuseone_for_python_backend(name, module, device_guard=torch_guard.make())
    # torch.nn reads this copy of the name to choose its fused transformer kernels, which need nested tensors.
    registration._privateuse1_backend_name = _UNNAMED
    if torch.__version__ < "2.13":
        _settle_cuda_guard()


def _settle_cuda_guard() -> None:
    """Without a GPU, Dynamo gives CUDA a guard that dies with its thread, and a later compile ends the process."""

    def settle_and_stay() -> None:
        _C._ensureCUDADeviceGuardSet()
        is_settled.set()
        threading.Event().wait()

    if is_main_thread():
        _C._ensureCUDADeviceGuardSet()
    else:
        is_settled = threading.Event()
        threading.Thread(target=settle_and_stay, daemon=True).start()
        is_settled.wait()


def tensor_without_data(
    device: torch.device, size: int, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...]
) -> Tensor:
    """Its storage has `size` bytes, and an address at which no memory can be mapped.

    Each address is new, since libraries tell tied weights by `data_ptr()`.
    """
    global _used
    address, _used = _UNMAPPED + _used, (_used + (size | 63) + 1) % _UNMAPPED
    storage = _C._construct_storage_from_data_pointer(address, device, size)
    tensor = _C._acc.create_empty_tensor(shape, dtype)
    if _swap_memory is None or tensor.stride() != stride:
        return _set(tensor, storage, 0, shape, stride)
    _swap_memory(tensor.untyped_storage(), storage)
    return tensor


def route_raw_access(is_own: Callable[[Any], bool], clone: Callable[[UntypedStorage], UntypedStorage]) -> None:
    """Copying a storage, pickling and printing go past the dispatcher or take many operators.

    They are replaced where `is_own` says so, which takes a tensor or a storage.
    """

    def replace(owner: Any, name: str, own: Callable[..., Any]) -> None:
        stock = getattr(owner, name)

        @functools.wraps(stock)
        def routed(subject: Any, *args: Any) -> Any:
            return own(stock, subject, *args) if is_own(subject) else stock(subject, *args)

        setattr(owner, name, routed)

    def on_host(stock: Callable[..., Any], tensor: Tensor, *args: Any) -> Any:
        return stock(torch_files.host_copy(tensor), *args)

    replace(UntypedStorage, "clone", lambda _, storage: clone(storage))
    replace(Tensor, "_reduce_ex_internal", on_host)
    replace(torch._tensor_str, "_tensor_str", on_host)
