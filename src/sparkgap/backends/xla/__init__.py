"""PJRT devices, driven by torch_xla. Importing this package does not import torch_xla."""

from sparkgap.backends.xla.backend import TPUBackend, XLABackend

__all__ = ["TPUBackend", "XLABackend"]
