"""Operators that are replaced above autograd, for a run, because their gradients are part of what is replaced.

Each replacement returns NotImplemented for a call that it leaves to torch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from sparkgap.core import torch_operators, torch_private, trees
from sparkgap.core.torch_device import KEY
from sparkgap.engines.jax import tensors
from sparkgap.engines.jax.composites import attention, layers, recurrent, reductions

_REPLACEMENTS: dict[str, Any] = {
    **attention.REPLACEMENTS,
    **recurrent.REPLACEMENTS,
    **layers.REPLACEMENTS,
    **reductions.REPLACEMENTS,
}
_FOR_COMPLEX_TOO = {
    _REPLACEMENTS[name] for name in ("tensor_split.tensor_indices_or_sections", "_pack_padded_sequence")
}
_FOR_STAND_INS_TOO = {own for name, own in recurrent.REPLACEMENTS.items() if name.endswith((".input", "_cell"))}
"""On Dynamo's stand-ins, torch would unroll the loop, and call fused kernels that cannot take those."""


def install(library: torch.library.Library) -> dict[str, Callable[..., Any]]:
    """Returns the kernels of the operators that torch defines by others."""
    composite = set(torch_operators.with_kernel("CompositeImplicitAutograd"))
    kernels: dict[str, Callable[..., Any]] = {}
    for name, own in _REPLACEMENTS.items():
        if name in composite:
            kernels[name] = partial(_choose, own, torch_operators.composite(torch_operators.named(name)))
            library.impl(name, kernels[name], f"Autograd{KEY}")
        else:
            stock = torch_private.kernel_in_force(name, f"Autograd{KEY}")
            library.impl(name, partial(_choose_with_keys, own, stock), f"Autograd{KEY}", with_keyset=True)
    return kernels


def _choose(own: Callable[..., Any], stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    is_real = own in _FOR_COMPLEX_TOO or not any(each.is_complex() for each in trees.tensors_in(args))
    is_own = tensors.is_own(args[0]) or (own in _FOR_STAND_INS_TOO and args[0].device.type == tensors.NAME)
    result = own(*args, **kwargs) if is_own and is_real else NotImplemented
    return stock(*args, **kwargs) if result is NotImplemented else result


def _choose_with_keys(
    own: Callable[..., Any], stock: Callable[..., Any], keys: Any, /, *args: Any, **kwargs: Any
) -> Any:
    return _choose(own, partial(stock, keys), *args, **kwargs)
