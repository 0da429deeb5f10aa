"""Let `torch.load` take an XLA device as `map_location`. torch would put a bare storage there, which cannot be."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

from sparkgap.core.environment import shared
from sparkgap.engines.base import names_xla_device
from sparkgap.state import placement


@shared
@contextmanager
def through_the_host() -> Iterator[None]:
    stock = torch.load

    @functools.wraps(stock)
    def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not names_xla_device(map_location):
            return stock(f, map_location, *args, **kwargs)
        return placement.device_copy(stock(f, "cpu", *args, **kwargs), map_location)

    with mock.patch.object(torch, "load", load):
        yield
