"""The hidden names beside a checkpoint, and the removal of those whose writer has died."""

import hashlib
import os
import posixpath
import re
import socket
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from sparkgap.state import contents

_SILENCE_SECONDS = 3600
"""Twice the time for which hosts wait for one another."""
_PARTIAL = re.compile(r"\.(?P<name>.+?)(\.((?P<machine>[0-9a-f]{8})-(?P<pid>\d{1,9})-)?[0-9a-f]{8})?\.partial")
_REPLACED = re.compile(r"\.(?P<name>.+)\.replaced")


def new_partial(path: str) -> str:
    """A name under which to write `path`. It says who the writer is."""
    folder, name = posixpath.split(path)
    return posixpath.join(folder, f".{_stem(name)}.{_machine()}-{os.getpid()}-{uuid.uuid4().hex[:8]}.partial")


def replaced(path: str) -> str:
    """Where the old checkpoint waits, if two paths cannot be swapped in one step."""
    folder, name = posixpath.split(path.rstrip("/"))
    return posixpath.join(folder, f".{name}.replaced")


def lock(file: IO[bytes]) -> bool:
    """Lock a local file until it is closed. Return False if another has the lock."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Some network file systems have no locks.
            return not isinstance(error, BlockingIOError)
    return True


def sweep(fs: AbstractFileSystem, folder: str) -> None:
    """Delete what dead writers have left in a folder. A failure here is no reason to lose the next checkpoint."""
    names: list[str] = []
    with suppress(OSError):
        names = list(contents.listing(fs, folder))
    busy = set()
    for match in filter(None, map(_PARTIAL.fullmatch, names)):
        with suppress(OSError, NotImplementedError):
            if _has_ended(match["machine"], match["pid"]) or _is_abandoned(fs, posixpath.join(folder, match[0])):
                contents.delete(fs, posixpath.join(folder, match[0]), is_our_name=bool(match["machine"]))
                continue
        busy.add(match["name"])
    for match in filter(None, map(_REPLACED.fullmatch, names)):
        with suppress(OSError):
            # Until its successor is whole, this is the only copy.
            path = posixpath.join(folder, match["name"])
            if _stem(match["name"]) not in busy and contents.is_whole(fs, path) and not contents.objection(fs, path):
                contents.delete(fs, posixpath.join(folder, match[0]))


def _stem(name: str) -> str:
    """fsspec's `mv` would read some names as patterns, and a long one leaves no room for the writer's."""
    return re.sub(r"[*?\[\]]", "_", name).encode(errors="replace")[:200].decode(errors="ignore")


def _machine() -> str:
    """Processes for which this is the same can see one another. Host names repeat, and containers share a kernel."""
    parts: list[object] = [socket.gethostname(), os.getuid() if sys.platform != "win32" else None]
    with suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return hashlib.blake2b(repr(parts).encode(), digest_size=4).hexdigest()


def _has_ended(machine: str | None, pid: str) -> bool:
    try:
        return machine == _machine() and psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def _is_abandoned(fs: AbstractFileSystem, path: str) -> bool:
    """For a writer that cannot be seen from here. A free lock alone proves nothing, as it may not span hosts."""
    is_local, is_directory = isinstance(fs, LocalFileSystem), fs.isdir(path)
    parts = [posixpath.join(path, name) for name in contents.listing(fs, path)] if is_directory else []
    if is_local or not parts:
        parts.append(path)
    if time.time() - max(fs.modified(part).timestamp() for part in parts) < _SILENCE_SECONDS:
        return False
    held = posixpath.join(path, contents.CLAIM) if is_directory else path
    if not is_local or not fs.isfile(held):
        return True
    with open(held, "r+b") as file:
        return lock(file)
