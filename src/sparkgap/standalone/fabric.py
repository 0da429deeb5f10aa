"""The names of `sparkgap.fabric`, for `lightning_fabric`."""

from importlib import import_module

from sparkgap.core import exports

_SOURCE = "sparkgap.standalone.plugins.fabric"
__all__ = list(import_module(_SOURCE).__all__)
__getattr__, __dir__ = exports.lazily(globals(), _SOURCE)
