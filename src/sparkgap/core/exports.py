"""Public names that load on first use, since Lightning takes seconds to import."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazily(scope: dict[str, Any], source: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return `__getattr__` and `__dir__` for a module whose remaining `__all__` comes from the module `source`."""

    def get(name: str) -> Any:
        if name in scope["__all__"]:
            return getattr(import_module(source), name)
        raise AttributeError(f"module {scope['__name__']!r} has no attribute {name!r}")

    return get, lambda: sorted({*scope, *scope["__all__"]})
