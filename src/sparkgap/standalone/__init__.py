"""The names of `sparkgap`, for `pytorch_lightning`."""

import sparkgap

__all__ = list(sparkgap.__all__)
__getattr__, __dir__ = sparkgap._lazily(globals(), "sparkgap.standalone.plugins.trainer")
