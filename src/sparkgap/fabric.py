"""sparkgap for `lightning.fabric`."""

from sparkgap.plugins.fabric import *  # noqa: F403
from sparkgap.plugins.fabric import __all__ as __all__
