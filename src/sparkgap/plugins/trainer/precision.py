"""The precision plug-in for Trainer."""

from torch.optim import Optimizer
from typing_extensions import override

from sparkgap.replay.update.clipping import Clipping

from ..namespace import FOR_TRAINER, Precision
from ..precision import DevicePrecision


class XLAPrecision(DevicePrecision, Precision):
    """Train in `"32-true"`, `"bf16-true"` or `"bf16-mixed"`."""

    exported_by = (FOR_TRAINER,)

    @override
    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: int | float) -> None:
        Clipping(by_norm=True, limit=float(clip_val)).in_place(self.main_params(optimizer))
