"""Replace a checkpoint, and nothing else, so that it is at all times the old one or the new one, whole."""

import ctypes
import glob
import os
import posixpath
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from sparkgap.state import contents, leftovers
from sparkgap.state.agreement import Gather, together


def write_atomically(url: str, write: Callable[[IO[bytes]], None]) -> None:
    """Call `write` on a hidden file beside the path or fsspec URL, then move that into place."""
    target = _Target(url, is_directory=False)
    with target.hidden() as partial:
        with open(partial, "wb") if target.is_local else target.fs.open(partial, "wb") as file:
            if target.is_local:
                leftovers.lock(file)
            write(file)
            if target.is_local:
                file.flush()
                os.fsync(file.fileno())
        target.replace_with(partial)


def write_directory(url: str, fill: Callable[[str], None], is_first: bool, gather: Gather) -> None:
    """Have each process `fill` the hidden directory whose URL it is given. The first then moves that into place."""
    target, _ = together(gather, lambda: _Target(url, is_directory=True))
    fs = target.fs
    with ExitStack() as cleanup, ExitStack() as held:

        def begin() -> str:
            partial = cleanup.enter_context(target.hidden())
            fs.makedirs(partial, exist_ok=True)
            fs.pipe_file(posixpath.join(partial, contents.CLAIM), b"")
            if target.is_local:
                leftovers.lock(held.enter_context(open(posixpath.join(partial, contents.CLAIM), "r+b")))
            return posixpath.basename(partial)

        name = together(gather, lambda: is_first and begin(), tell=lambda name: name)[1][0]
        partial = posixpath.join(target.folder, name)
        claim = posixpath.join(partial, contents.CLAIM)

        def check_sharing() -> None:
            fs.invalidate_cache()
            if not fs.exists(claim):
                raise RuntimeError(
                    f"The sharded checkpoint {url!r} cannot be written: the hosts do not all see the same directory "
                    "there. Save to a place that they share, such as a bucket, or pass state_dict_type='full'."
                )

        def finish() -> None:
            held.close()
            fs.rm_file(claim)  # This fails if the directory was taken for abandoned, and has lost files.
            target.replace_with(partial)

        together(gather, check_sharing)
        folder_url = target.folder if target.is_local else posixpath.dirname(url.rstrip("/"))
        together(gather, lambda: fill(posixpath.join(folder_url, name)))
        together(gather, lambda: finish() if is_first else None)


def remove(url: str) -> None:
    """Delete a checkpoint. Anything else stays, with a warning, since tidying up is no reason to end a run."""
    fs, path = url_to_fs(url)
    if isinstance(fs, LocalFileSystem) and os.path.islink(path):
        os.remove(path)
    elif objection := contents.objection(fs, path):
        warnings.warn(
            f"{url!r} was not removed: it {objection}, and only a checkpoint is ever deleted. Remove it yourself.",
            stacklevel=1,
        )
    else:
        contents.delete(fs, leftovers.replaced(path))
        contents.delete(fs, path)


def readable(url: str) -> str:
    """Return `url`, or the checkpoint that it replaced if the writer was stopped between its two moves."""
    if url.startswith(("http://", "https://")):
        return url
    target = _Target(url, is_directory=True)
    old = leftovers.replaced(target.path)
    if contents.is_whole(target.fs, target.path) or not contents.is_whole(target.fs, old):
        return url
    return old if target.is_local else leftovers.replaced(url)


@contextmanager
def explaining(url: str) -> Iterator[None]:
    """Name the checkpoint in the system's error for a failed write."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if (cause := system_error(error)) is None:
            raise
        raise OSError(
            cause.errno,
            f"The checkpoint {url!r} could not be written: {cause.strerror}. An earlier file of that name is "
            "unchanged. Free some space, or save to another place",
        ) from error


def system_error(error: BaseException) -> OSError | None:
    """When a write fails, torch raises an error of its own while it closes the archive."""
    cause = error if isinstance(error, OSError) else error.__context__
    return cause if isinstance(cause, OSError) and cause.errno is not None else None


class _Target:
    """The place of a checkpoint that is to be a file or a directory."""

    def __init__(self, url: str, is_directory: bool) -> None:
        self.url, self.is_directory = url, is_directory
        self.fs, path = url_to_fs(url)
        self.is_local = isinstance(self.fs, LocalFileSystem)
        # A link keeps pointing at the checkpoint.
        self.path: str = os.path.realpath(path).replace(os.sep, "/") if self.is_local else path.rstrip("/")
        self.folder = posixpath.dirname(self.path)

    @contextmanager
    def hidden(self) -> Iterator[str]:
        """Yield a path to write to, at which nothing is left afterwards."""
        self._check()
        self.fs.makedirs(self.folder, exist_ok=True)
        leftovers.sweep(self.fs, self.folder)  # First, as the new checkpoint may need the room.
        partial = leftovers.new_partial(self.path)
        try:
            yield partial
        finally:
            with suppress(OSError):
                contents.delete(self.fs, partial, is_our_name=True)

    def replace_with(self, partial: str) -> None:
        fs, path, old = self.fs, self.path, leftovers.replaced(self.path)
        self._check()  # Again, as writing takes long.
        if not fs.exists(path) or (not self.is_directory and fs.isfile(path)):
            self._move(partial, path)
        elif not (self.is_local and _exchange(partial, path)):
            if contents.is_whole(fs, path):
                self._refuse(old, contents.objection(fs, old))
                contents.delete(fs, old)
                self._move(path, old)
            contents.delete(fs, path)
            self._move(partial, path)
        with suppress(OSError):
            contents.delete(fs, old)

    def _check(self) -> None:
        self.fs.invalidate_cache(self.folder)
        self._refuse(self.url, contents.objection(self.fs, self.path))
        if self.is_local and self.path == os.getcwd():
            self._refuse(self.url, "is the working directory")
        if not self.is_directory and self.fs.isdir(self.path) and not contents.listing(self.fs, self.path):
            self._refuse(self.url, "is a directory")

    def _refuse(self, name: str, objection: str | None) -> None:
        if objection:
            kind = IsADirectoryError if self.fs.isdir(self.path) and not self.is_directory else FileExistsError
            raise kind(
                f"The checkpoint was not saved: {name!r} {objection}, and only a checkpoint is ever replaced. "
                "Save under another name, or move that away."
            )

    def _move(self, source: str, target: str) -> None:
        fs = self.fs
        if self.is_local:
            os.replace(source, target)
        elif not fs.isdir(source) and not glob.has_magic(source):  # `mv` would read the name as a pattern.
            fs.mv(source, target)
        else:
            try:
                self._copy(source, target)
            except NotImplementedError:  # A store that cannot copy can rename.
                contents.delete(fs, target)
                fs.mv(source, target, recursive=True)
            contents.delete(fs, source)

    def _copy(self, source: str, target: str) -> None:
        """`mv` copies in any order, so a directory could look whole before it is."""
        if not self.fs.isdir(source):
            self.fs.cp_file(source, target)
            return
        self.fs.makedirs(target, exist_ok=True)
        for name in reversed(contents.files(self.fs, source)):
            self.fs.cp_file(posixpath.join(source, name), posixpath.join(target, name))


def _exchange(one: str, other: str) -> bool:
    """Swap two paths in one step, where Linux and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    here, exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    return rename is not None and rename(here, os.fsencode(one), here, os.fsencode(other), exchange) == 0
