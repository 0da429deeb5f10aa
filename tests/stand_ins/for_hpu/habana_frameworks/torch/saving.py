"""In lazy mode the bridge replaces `torch.save`, though not `torch.serialization.save`."""

import torch

from habana_frameworks.torch.utils.internal import is_lazy


def _cloned(value):
    """Each tensor gets memory of its own, and each container becomes a plain one."""
    if isinstance(value, dict):
        return dict(zip(value, map(_cloned, value.values()), strict=True))
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return (list if isinstance(value, list) else tuple)(map(_cloned, value))
    return value.detach().cpu().clone() if isinstance(value, torch.Tensor) else value


if is_lazy():
    torch.save = lambda obj, f, **options: torch.serialization.save(
        _cloned(obj), f, **{"pickle_protocol": 4, **options}
    )
