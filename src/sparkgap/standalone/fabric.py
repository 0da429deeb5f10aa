"""The names of `sparkgap.fabric`, for `lightning_fabric`."""

import sparkgap.fabric

__all__ = list(sparkgap.fabric.__all__)
__getattr__, __dir__ = sparkgap._lazily(globals(), "sparkgap.standalone.plugins.fabric")
