"""A tensor on the device is a plain torch tensor, whose storage has no memory but holds a `Value`."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from sparkgap.core import torch_device
from sparkgap.engines.jax.arrays import Array
from sparkgap.engines.jax.views import Layout

NAME = "jax"


class Form:
    """The shape, dtype and sharding of an array. `form_of` makes each once, so that they compare by identity."""

    __slots__ = ("dtype", "layout", "nbytes", "shape", "sharding")

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, sharding: Any) -> None:
        self.shape, self.dtype, self.sharding = tuple(shape), dtype, sharding
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.layout = Layout.contiguous(dtype, shape)


form_of = functools.lru_cache(maxsize=2**14)(Form)


class Value:
    """The contents of a storage at one time. Only storages hold one, so it lives exactly as long as it can be read.

    It has an array of its own, or a place on a tape that will compute it, or neither if nothing has been written.
    """

    __slots__ = ("__weakref__", "array", "form", "origin", "place", "tape")

    def __init__(self, form: Form, array: Array = None, tape: Any = None, place: int = 0) -> None:
        self.form, self.array, self.tape, self.place = form, array, tape, place
        self.origin: int | None = None
        """The tape's input that the storage held before it was changed in place."""


class Member(Value):
    """The present contents of a stretch of a pool's vector, from `start` on. It has no `array`. See `pools.py`."""

    __slots__ = ("pool", "start")

    def __init__(self, form: Form, pool: Any, start: int) -> None:
        self.form, self.pool, self.start = form, pool, start
        self.tape = self.origin = None


def holder(value: Value) -> Value:
    """The value that has this one's array, or will."""
    return value.pool.storage.value if type(value) is Member else value


@functools.cache
def device() -> torch.device:
    """torch gives a device from Python the index 0, whichever of XLA's it stands for."""
    return torch.device(NAME, 0)


def new(value: Value, layout: Layout) -> Tensor:
    tensor: Any = torch_device.tensor_without_data(device(), value.form.nbytes, *layout)
    tensor.untyped_storage().value = value
    return tensor


def value_of(tensor: Any) -> Value:
    return tensor.untyped_storage().value


def is_own(subject: Any) -> bool:
    """Takes a tensor or a storage. Dynamo's stand-ins name the device too, but have no value."""
    if subject.device.type != NAME:
        return False
    is_plain = not isinstance(subject, Tensor) or subject.layout == torch.strided
    return is_plain and hasattr(subject.untyped_storage() if isinstance(subject, Tensor) else subject, "value")


def is_whole_storage(tensor: Tensor) -> bool:
    """Whether the tensor is its storage's array, element for element."""
    form = value_of(tensor).form
    return tensor.dtype == form.dtype and tensor.shape == form.shape and tensor.is_contiguous()
