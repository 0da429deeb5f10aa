"""The names of `sparkgap`, for `pytorch_lightning`."""

import sparkgap
from sparkgap.core import exports

__all__ = list(sparkgap.__all__)
__getattr__, __dir__ = exports.lazily(globals(), "sparkgap.standalone.plugins.trainer")
