"""Replace a file or a directory so that it is at all times the old one or the new one, whole."""

import ctypes
import glob
import os
import posixpath
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

_SUFFIX, _OLD_SUFFIX = ".partial", ".replaced"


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


@contextmanager
def replacing_directory(url: str, is_writer: bool, wait: Callable[[], object]) -> Iterator[str]:
    """Yield the URL of a hidden directory, then move that into place. Several processes may fill it.

    Each of those passes a `wait` that returns once all have called it, and one of them is the writer.
    """
    partial_url = _hidden(url, _SUFFIX)
    (fs, path), (_, partial), (_, old) = map(url_to_fs, (url, partial_url, _hidden(url, _OLD_SUFFIX)))
    if is_writer:
        _remove(fs, partial)
        fs.makedirs(partial, exist_ok=True)
    wait()
    try:
        yield partial_url
    except BaseException:
        with suppress(OSError):
            _remove(fs, partial)
        raise
    if is_writer:
        if not (isinstance(fs, LocalFileSystem) and _exchange(partial, path)):
            if fs.exists(path):
                _remove(fs, old)
                fs.mv(path, old, recursive=True)
            fs.mv(partial, path, recursive=True)
        _remove(fs, partial)
        _remove(fs, old)
    wait()


def whole_directory(url: str, marker: str) -> str:
    """Return `url`, or the directory that it replaced if the writer was stopped between its two moves."""
    old = _hidden(url, _OLD_SUFFIX)
    fs, path = url_to_fs(url)
    is_cut_short = not fs.isfile(path) and not fs.exists(posixpath.join(path, marker))
    return old if is_cut_short and fs.exists(url_to_fs(old)[1]) else url


def _hidden(url: str, suffix: str) -> str:
    folder, name = posixpath.split(url.rstrip("/"))
    return posixpath.join(folder, f".{name}{suffix}")


def _remove(fs: AbstractFileSystem, path: str) -> None:
    if fs.exists(path):
        fs.rm(path, recursive=True)


def _exchange(one: str, other: str) -> bool:
    """Swap two paths in one step, where Linux and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    here, exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    return rename is not None and rename(here, os.fsencode(one), here, os.fsencode(other), exchange) == 0


def _move(fs: AbstractFileSystem, source: str, target: str) -> None:
    if not glob.has_magic(source):
        fs.mv(source, target)
        return
    fs.cp_file(source, target)  # `mv` would read the name as a pattern.
    fs.rm_file(source)
