"""Replace a file so that it is at all times the old one or the new one, whole."""

import glob
import os
import posixpath
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

_SUFFIX = ".partial"


def write_atomically(url: str, write: Callable[[IO[bytes]], None]) -> None:
    """Call `write` on a hidden file beside the path or fsspec URL, then move that into place."""
    fs, path = url_to_fs(url)
    is_local = isinstance(fs, LocalFileSystem)
    if is_local:
        path = os.path.realpath(path)  # A link keeps pointing at the checkpoint.
    if fs.isdir(path):
        raise IsADirectoryError(f"{url!r} is a directory. Give the path of a file.")
    folder, name = posixpath.split(path)
    fs.makedirs(folder, exist_ok=True)
    prefix = posixpath.join(folder, f".{name}.")
    if is_local:  # A killed writer's leftovers would otherwise fill the disk.
        for leftover in glob.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 8}{_SUFFIX}"):
            with suppress(OSError):
                os.remove(leftover)
    partial = f"{prefix}{uuid.uuid4().hex[:8]}{_SUFFIX}"
    try:
        with open(partial, "wb") if is_local else fs.open(partial, "wb") as file:
            write(file)
            if is_local:
                file.flush()
                os.fsync(file.fileno())
        if is_local:
            os.replace(partial, path)
        else:
            _move(fs, partial, path)
    except BaseException:
        with suppress(OSError):
            fs.rm_file(partial)
        raise


def _move(fs: AbstractFileSystem, source: str, target: str) -> None:
    if not glob.has_magic(source):
        fs.mv(source, target)
        return
    fs.cp_file(source, target)  # `mv` would read the name as a pattern.
    fs.rm_file(source)
