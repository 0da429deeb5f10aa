"""What `debug=True` prints."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch_xla.debug import metrics

from sparkgap.core.environment import variable
from sparkgap.engines.torch_xla import private

_FRAMES = 12
_native_is_on = False


@contextmanager
def analysing() -> Iterator[Callable[[int], None] | None]:
    """Turn on torch_xla's analysis. Yields a listener for compiles if that can no longer report them.

    torch_xla decides at the first compile of a process whether it will explain compiles, and never looks again.
    """
    global _native_is_on
    asked_by_user = os.environ.get("PT_XLA_DEBUG", "0") != "0"
    _native_is_on = _native_is_on or asked_by_user or not private.graphs.has_compiled()
    with variable("PT_XLA_DEBUG", "1"):
        if _native_is_on:
            yield None
            return
        _say(
            "torch_xla has compiled in this process already, so it will not explain each graph and sparkgap lists "
            "the compiles instead. For the full analysis, pass debug=True to the first Trainer."
        )
        try:
            yield _explain
        finally:
            _say(metrics.short_metrics_report())


def _explain(compiles: int) -> None:
    frames = "".join(traceback.format_stack(limit=_FRAMES)[:-1])
    _say(f"{compiles} new program(s) compiled by the time of this call:\n{frames}")


def _say(text: str) -> None:
    print("\n".join(f"Compilation Analysis: {line}" for line in text.splitlines()), file=sys.stderr)
