"""The trace that an engine's library records: the names in it, and its files."""

import gzip
import json
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

Label = Callable[[str], AbstractContextManager[Any]]

label: Label = nullcontext
"""Makes a block a span of the trace, if one is being recorded."""


def program(name: str) -> AbstractContextManager[Any]:
    return label(f"[Program]{name}")


@contextmanager
def labelling(with_library: Label) -> Iterator[None]:
    global label
    if label is not nullcontext:
        raise RuntimeError("Another XLAProfiler is recording, and a process has room for one. End that one first.")
    label = with_library
    try:
        yield
    finally:
        label = nullcontext


@contextmanager
def for_perfetto(folder: str) -> Iterator[None]:
    """Take the field `metadata`, on which Perfetto's reader fails, out of this host's traces from within the block."""

    def written() -> set[tuple[Path, int]]:
        paths = Path(folder).glob(f"plugins/profile/*/{socket.gethostname()}.trace.json.gz")
        return {(path, path.stat().st_mtime_ns) for path in paths}

    earlier = written()
    yield
    for path, _ in written() - earlier:
        trace = json.loads(gzip.decompress(path.read_bytes()))
        trace.pop("metadata", None)
        path.write_bytes(gzip.compress(json.dumps(trace).encode(), compresslevel=1))
