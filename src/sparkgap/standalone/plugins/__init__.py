"""`sparkgap.plugins` once more, under a name for which its `namespace` module imports `pytorch_lightning`."""

from importlib import import_module
from pathlib import Path

__path__ = [str(Path(__file__).parents[2] / "plugins")]

import_module("pytorch_lightning")  # First, for the reason given in `sparkgap.plugins`.
