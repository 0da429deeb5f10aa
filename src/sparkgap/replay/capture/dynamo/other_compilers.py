"""The user's own `torch.compile`, whose default backend knows no XLA device. The code runs as it would without."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch._dynamo import eval_frame

from sparkgap.core.environment import shared
from sparkgap.replay.capture.dynamo import settings

_PASSED_OVER = ("inductor", "openxla")
"""Not the other backends, as torch itself needs those to export a model and for `torch.cond`."""
_set_count = getattr(eval_frame, "set_fullgraph_compiled_frame_count", lambda _: -1)
"""It returns the count so far, which only -1 ends. Newer torch raises if `fullgraph=True` has compiled nothing."""


@shared
@contextmanager
def passed_over() -> Iterator[None]:
    with mock.patch.object(eval_frame, "_callback_from_stance", _choose):
        yield


def _choose(callback: Any) -> Any:
    if callback and _backend_of(callback) in _PASSED_OVER:
        if _set_count(-1) >= 0:
            _set_count(1)
        callback = sys._getframe(1).f_locals.get("prior")  # Within a step in pieces, that is ours.
    # Any other stance is meant for the user's compiles, and would hand our frames to another backend.
    return None if settings.is_forced_eager() else callback


def _backend_of(callback: Any) -> str | None:
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    return getattr(callback, "compiler_name", None)
