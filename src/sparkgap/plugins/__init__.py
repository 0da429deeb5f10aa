"""The classes that plug into Lightning.

Imports within this package are relative, because `sparkgap.standalone` loads it a second time.
"""

# After `register()`, this import loads our other modules, so none of them may be half loaded by then.
import lightning  # noqa: F401
