"""Why Dynamo stops, in the user's terms."""

import re

from sparkgap.replay.capture.dynamo import _KNOWN_BREAKS
from sparkgap.report.record import Unreplayable

_KNOWN = (
    *_KNOWN_BREAKS,
    (r"generic_jump", "branches on the value of a tensor", "Use torch.where, or a mask."),
    (r"numpy|NumPy", "computes with NumPy", "Use torch, or compute it in a hook such as on_train_batch_start."),
    (r"Tensor\.backward|autograd\.(grad|backward)", "runs a backward pass of its own", ""),
    (r"intermediate hooks|register_hook|[Bb]ackward hooks|retain_grad", "asks to see a gradient", ""),
    (r"requires_grad", "changes requires_grad", ""),
    (r"[Dd]ata[- ]dependent", "needs the value of a tensor", ""),
)


def known(message: str) -> Unreplayable | None:
    """`message` is Dynamo's."""
    text = message.split("from user code")[0]
    for sign, reason, remedy in _KNOWN:
        if re.search(sign, text):
            return Unreplayable(reason, remedy=remedy)
    callee = re.search(r"(?:the builtin|the function|trace method) `([\w.]*\w)", text)
    return Unreplayable(f"calls {callee[1]}, which cannot be compiled") if callee else None
