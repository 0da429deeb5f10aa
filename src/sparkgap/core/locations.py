"""Find the line of the user's code behind an event."""

import functools
import importlib.util
import inspect
import os
import sysconfig
from collections.abc import Iterable
from typing import Any

import torch

Frame = tuple[str, int | None]

_GENERATED = ("<frozen", "<eval_with_key")
OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
TORCH = os.path.dirname(torch.__file__) + os.sep
_MACHINERY = (TORCH, OURS)
_LIBRARIES = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})
_PACKAGE_FOLDERS = tuple(f"{os.sep}{name}{os.sep}" for name in ("site-packages", "dist-packages"))


def innermost(frames: Iterable[Frame]) -> str | None:
    """Pick from a stack, given outermost first, the deepest frame that the user wrote, or else a library's."""
    outside = [frame for frame in frames if not frame[0].startswith((*_MACHINERY, *_GENERATED))]
    own = [frame for frame in outside if not is_installed(frame[0])]
    return "{}:{}".format(*(own or outside)[-1]) if outside else None


def definition(function: Any) -> str:
    """Say where a function, method or callable object is defined."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else type(function).__qualname__


def is_users(function: Any) -> bool:
    """Whether a function is defined outside the installed libraries."""
    place = definition(function)
    return not place.startswith(_MACHINERY) and not is_installed(place)


def is_installed(file: str) -> bool:
    """A process may also see the packages of the system, of the user, or of another environment."""
    return file.startswith(_LIBRARIES) or any(folder in file for folder in _PACKAGE_FOLDERS)


def caller(framework: tuple[str, ...]) -> str | None:
    """Find the user's line behind the present call, or None if code in the folders `framework` made it by itself."""
    frame, library = inspect.currentframe(), None
    while frame is not None:
        file = frame.f_code.co_filename
        if file.startswith(framework):
            break
        if library and file.startswith(OURS):  # sparkgap itself called the library.
            return None
        if not file.startswith((*_MACHINERY, *_GENERATED)):
            if not is_installed(file):
                return f"{file}:{frame.f_lineno}"
            library = library or f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return library


def library_below(frames: Iterable[Frame]) -> tuple[str, str] | None:
    """The package and the line at which a stack ends, unless that is the user's own code."""
    file, line = [frame for frame in frames if not frame[0].startswith((OURS, *_GENERATED))][-1]
    if not is_installed(file):
        return None
    folder = next(each for each in (*_PACKAGE_FOLDERS, *_LIBRARIES) if each in file)
    return file.rpartition(folder)[2].split(os.sep)[0].removesuffix(".py"), f"{file}:{line}"


def folders_of(package: str) -> list[str]:
    """Where a package lies, if it is installed. This does not import it."""
    spec = importlib.util.find_spec(package)
    return [os.path.join(folder, "") for folder in (spec and spec.submodule_search_locations) or ()]
