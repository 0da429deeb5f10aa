"""The function that `FILE.py:FUNCTION` names, which returns a module and its data."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import util
from typing import Any

from sparkgap.cli import CommandError


class Target:
    """Runs the file once, as `python FILE.py` would but for its `__main__` part."""

    def __init__(self, text: str) -> None:
        self._text = text
        path, _, self._name = text.rpartition(":")
        spec = util.spec_from_file_location("sparkgap_target", path) if os.path.isfile(path) else None
        if spec is None or spec.loader is None or not self._name:
            raise CommandError(f"{text!r} does not name a function in a Python file. Write it like train.py:build.")
        self.script = sys.modules[spec.name] = util.module_from_spec(spec)
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        sys.argv = [path]
        with self.running():
            spec.loader.exec_module(self.script)
        if not callable(getattr(self.script, self._name, None)):
            raise CommandError(f"{path} has no function {self._name!r}. It should return the module and a batch.")

    def build(self) -> tuple[Any, Any]:
        with self.running():
            built = getattr(self.script, self._name)()
        if not isinstance(built, tuple | list) or len(built) != 2:
            raise CommandError(
                f"{self._name}() returned a {type(built).__name__}. "
                "Return the module and a batch, loader or data module."
            )
        return built[0], built[1]

    @contextmanager
    def running(self) -> Iterator[None]:
        """For the user's code. Python's own exit code after an error, 1, would pass for a verdict."""
        try:
            yield
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            raise CommandError(f"{self._text} failed with {error!r}.") from error
