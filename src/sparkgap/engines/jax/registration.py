"""Make `jax` a device of torch's. That cannot be undone, so it waits until a strategy needs it."""

import functools
import warnings
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from sparkgap.core import torch_device, torch_operators
from sparkgap.core.threads import in_turn
from sparkgap.core.torch_device import KEY
from sparkgap.core.torch_operators import Operator
from sparkgap.engines.jax import launches, memory, operators, tensors
from sparkgap.engines.jax.lowerings import DECOMPOSITIONS, RULES

_MODULE = SimpleNamespace(
    # Were it available, torch would take it for the process's accelerator: for pinned memory, streams and profiles.
    is_available=lambda: False,
    is_initialized=lambda: True,
    device_count=lambda: 1,
    current_device=lambda: 0,
    device=lambda _: nullcontext(),
    synchronize=lambda _=None: launches.finish(),
    get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    # Seeds come from the host's generator.
    _is_in_bad_fork=lambda: False,
    manual_seed_all=lambda _: None,
    get_rng_state=lambda _=None: torch.get_rng_state(),
    set_rng_state=lambda state, _=None: torch.set_rng_state(state),
)


_NOT_FOR_ALL_DEVICES = ("mode.values", "addr_", "conj_physical_")
"""torch's general kernels for these refuse an added device, or skip a check on it."""


@functools.cache
def register() -> tuple[torch.library.Library, ...]:
    """Kernels last as long as their libraries, which the cache therefore keeps."""
    torch_device.add(tensors.NAME, _MODULE)
    torch_device.route_raw_access(tensors.is_own, memory.clone_storage)
    if torch.cuda.is_available():
        warnings.warn(
            "sparkgap has added the device 'jax' to torch, which allows one accelerator in a process. From now on a "
            "backward pass on 'cuda' tensors fails here. Train with accelerator='cuda' in another process.",
            stacklevel=1,
        )
    everything, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(in_turn(operators.on_host), KEY)
    everything.fallback(torch.library.fallthrough_kernel, f"Autocast{KEY}")
    # By name, since torch would rather take a structured operator through its `out=` form than to a fallback.
    composite = set(torch_operators.with_kernel("CompositeImplicitAutograd"))
    native = [torch_operators.named(name) for name in torch_operators.with_kernel("CPU")]
    native += map(torch_operators.named, _NOT_FOR_ALL_DEVICES)
    computing = {each: functools.partial(_dispatch, each) for each in (*native, *RULES, *DECOMPOSITIONS)}
    others = {operator: in_turn(kernel) for operator, kernel in memory.kernels().items()}
    for operator, kernel in (computing | others).items():
        if operator in DECOMPOSITIONS or operator.name().removeprefix("aten::") not in composite:
            library.impl(operator, kernel, KEY)
    return everything, library


@in_turn
def _dispatch(operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
    return operators.kernel_of(operator)(*args, **kwargs)
