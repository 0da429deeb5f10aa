"""Say which import is right when an object reaches another of Lightning's packages than its own."""

from typing import ClassVar

from . import lightning_private
from .namespace import IMPORTS


class NamesItsImport:
    """Lightning rejects an object of another package as "invalid", with its repr. So the repr has the remedy."""

    exported_by: ClassVar[tuple[str, ...]]

    def __repr__(self) -> str:
        name = next(cls.__name__ for cls in type(self).__mro__ if cls.__module__.startswith("sparkgap."))
        package = lightning_private.package_being_configured()
        if package is None or IMPORTS[package] in self.exported_by:
            return super().__repr__()
        return f"<{self.exported_by[0]}.{name}, but {package} needs: from {IMPORTS[package]} import {name}>"
