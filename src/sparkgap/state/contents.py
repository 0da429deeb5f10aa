"""Tell a checkpoint from anything else at a path. Nothing else is ever deleted."""

import posixpath
import re
from contextlib import suppress

from fsspec import AbstractFileSystem

OUTLINE = "meta.pt"
"""The file that makes a directory whole: it is the last to be written or copied, and the first to be deleted."""
NOTE = "HOW-TO-LOAD.txt"
CLAIM = ".writer"
"""The first file in a directory that is being filled."""

_OF_TORCH = re.compile(r"__\d+_\d+\.distcp|(__\d+)?\.metadata(\.tmp)?")
_OURS = re.compile("|".join([*map(re.escape, (OUTLINE, NOTE, CLAIM)), rf"\.{re.escape(OUTLINE)}\..+\.partial"]))
_ZIP, _ZIP_HEADER_BYTES = b"PK\x03\x04", 30
_OLD_TORCH = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
"""The number at the start of a file in the format that torch had before zip."""


def objection(fs: AbstractFileSystem, path: str) -> str | None:
    """Say how what is at `path` differs from a checkpoint, whole or cut short. Nothing and emptiness do not."""
    if not fs.exists(path):
        return None
    if fs.isdir(path):
        entries = listing(fs, path)
        foreign = [
            n for n, is_file in entries.items() if not (is_file and (_OF_TORCH.fullmatch(n) or _OURS.fullmatch(n)))
        ]
        if OUTLINE in entries and not any(map(_OF_TORCH.fullmatch, entries)):
            foreign.append(OUTLINE)  # The name is common, and proves nothing without shards.
        if not foreign:
            return None
        more = f" and {len(foreign) - 3} more" if len(foreign) > 3 else ""
        return f"is a directory that holds {', '.join(map(repr, sorted(foreign)[:3]))}{more}"
    return None if fs.isfile(path) and _is_from_torch(fs, path) else "is a file that torch.save did not write"


def is_whole(fs: AbstractFileSystem, path: str) -> bool:
    return bool(fs.isfile(path) or fs.exists(posixpath.join(path, OUTLINE)))


def listing(fs: AbstractFileSystem, folder: str) -> dict[str, bool]:
    """Map each name in a folder to whether it is a file."""
    fs.invalidate_cache(folder)
    entries = {entry["name"].rstrip("/"): entry["type"] == "file" for entry in fs.ls(folder, detail=True)}
    # An object store may list a folder as an entry of itself.
    return {posixpath.basename(name): is_file for name, is_file in entries.items() if name != folder.rstrip("/")}


def files(fs: AbstractFileSystem, folder: str) -> list[str]:
    """The names in a checkpoint's directory, in the order in which to delete them."""
    return sorted(listing(fs, folder), key=lambda name: (name != OUTLINE, name != CLAIM, name))


def delete(fs: AbstractFileSystem, path: str, is_our_name: bool = False) -> None:
    """Delete `path` if it is a checkpoint. In a directory this goes by name, so a file that arrives meanwhile survives.

    A file under a name that only we give may hold anything, as its write has not ended.
    """
    with suppress(FileNotFoundError):  # Another process may be deleting it too.
        if not fs.exists(path) or (not (is_our_name and fs.isfile(path)) and objection(fs, path)):
            return
        if not fs.isdir(path):
            fs.rm_file(path)
            return
        for name in files(fs, path):
            if _OF_TORCH.fullmatch(name) or _OURS.fullmatch(name):
                fs.rm_file(posixpath.join(path, name))
        with suppress(OSError):  # On an object store it has gone with its last file.
            fs.rmdir(path)


def _is_from_torch(fs: AbstractFileSystem, path: str) -> bool:
    """torch's archive starts with its pickle. Only the start is read, as a checkpoint may have lost its end."""
    head = fs.cat_file(path, 0, 512) if fs.size(path) else b""
    if not _ZIP.startswith(head[:4]):
        return head.startswith(b"\x80") and _OLD_TORCH in head[:32]
    end = _ZIP_HEADER_BYTES + int.from_bytes(head[26:28], "little")
    return len(head) < min(end, 512) or head[_ZIP_HEADER_BYTES:end].endswith(b"/data.pkl")
