"""Python runs this in each child process of a test, to halve the time that it takes to start."""

import atexit
import gc

from wrapt import when_imported

gc.set_threshold(200_000)
atexit.register(gc.freeze)


@when_imported("lightning_utilities.core.imports")
def _hide_optional_packages(imports):
    """torchmetrics imports each of these that it finds, for metrics that no test uses."""
    hidden = ("scipy", "matplotlib", "transformers")
    is_met, is_available = imports.RequirementCache.__bool__, imports.package_available
    imports.RequirementCache.__bool__ = lambda self: not (self.requirement or "").startswith(hidden) and is_met(self)
    imports.package_available = lambda name: name not in hidden and is_available(name)
