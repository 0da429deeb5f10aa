"""Between torch's dtypes and host tensors, and NumPy's."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
import torch
from jax import numpy as jnp
from torch import Tensor

from sparkgap.core import matmul

Array = Any
"""An array of JAX or NumPy, or a tracer."""
_PRECISIONS = {"highest": "highest", "high": "high", "medium": "default"}


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """Raises TypeError for one that XLA lacks."""
    return jnp.dtype(str(dtype).removeprefix("torch."))


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return getattr(torch, dtype.name)


def from_tensor(tensor: Tensor) -> np.ndarray[Any, Any]:
    """Copy a host tensor. `.numpy()` knows no bfloat16, and forbids the tensor to be resized ever after."""
    source = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    array = np.empty(source.shape, numpy_dtype(source.dtype))
    ctypes.memmove(array.ctypes.data, source.data_ptr(), array.nbytes)
    return array


def to_tensor(array: np.ndarray[Any, Any], dtype: torch.dtype) -> Tensor:
    source = np.ascontiguousarray(array)
    tensor = torch.empty(array.shape, dtype=dtype, device="cpu")
    ctypes.memmove(tensor.data_ptr(), source.ctypes.data, source.nbytes)
    return tensor


@contextmanager
def settings() -> Iterator[None]:
    """JAX as lowerings need it, for this thread and this block, whatever the user's own JAX code has chosen."""
    with (
        jax.enable_x64(True),
        jax.default_matmul_precision(_PRECISIONS[matmul.precision()]),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.threefry_partitionable(True),
        jax.disable_jit(False),
    ):
        yield
