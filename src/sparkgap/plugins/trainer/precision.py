"""The precision plug-in for Trainer."""

from ..namespace import FOR_TRAINER, Precision
from ..precision import DevicePrecision


class XLAPrecision(DevicePrecision, Precision):
    """Train in `"32-true"`, `"bf16-true"` or `"bf16-mixed"`."""

    exported_by = (FOR_TRAINER,)
