"""Starting the further processes of a job."""

import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

from ..namespace import fabric


def is_interactive() -> bool:
    return bool(fabric.utilities.imports._IS_INTERACTIVE)


def intercept_launch(launcher: Any, before: Callable[[], None], popen: Callable[..., Any]) -> None:
    """Have Lightning's script launcher call `before`, and then start each further rank with `popen`."""
    launcher._call_children_scripts = functools.partial(_start_children, launcher, before, popen)


def _start_children(launcher: Any, before: Callable[[], None], popen: Callable[..., Any]) -> None:
    before()
    with mock.patch.object(sys.modules[type(launcher).__module__], "subprocess", SimpleNamespace(Popen=popen)):
        type(launcher)._call_children_scripts(launcher)
