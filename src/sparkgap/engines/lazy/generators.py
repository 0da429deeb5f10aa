"""`torch.Generator(device)` gives one on the host, from which the device takes its seeds. torch can make none there."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Generator

from sparkgap.core.environment import shared
from sparkgap.engines.base import names_xla_device


class _Stock(type(Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, Generator) if cls is _OnHost else super().__instancecheck__(value)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, Generator) if cls is _OnHost else super().__subclasscheck__(kind)


class _OnHost(Generator, metaclass=_Stock):
    """It makes objects of torch's own class. Their pickles name whatever `torch.Generator` is, hence its names."""

    __module__, __qualname__ = "torch", "Generator"

    def __new__(cls, device: Any = "cpu") -> Any:
        make: Any = Generator.__new__
        return make(Generator if cls is _OnHost else cls, "cpu" if names_xla_device(device) else device)


@shared
@contextmanager
def on_host() -> Iterator[None]:
    with mock.patch.object(torch, "Generator", _OnHost):
        yield
