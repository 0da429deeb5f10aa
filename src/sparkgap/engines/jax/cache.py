"""Compile a program once: in this process, and for later ones.

JAX's own cache on disk is one setting for the whole process, which would take in the user's programs too.
"""

import hashlib
import os
import pickle
import tempfile
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import jaxlib
from cachetools import LRUCache
from jax.experimental import serialize_executable

from sparkgap.core.environment import cache_folder, trim_heap
from sparkgap.engines.jax import private

MAX_BYTES = 2**31
_WORTH_KEEPING_SECONDS = 0.05
_LARGE_TEXT = 2**16

compile_times: list[float] = []
"""The seconds that each compile of this process took."""
_in_memory: LRUCache[str, Any] = LRUCache(512)


def compiled(lowered: Any, devices: Sequence[Any], options: Mapping[str, Any]) -> Any:
    setting = [jaxlib.__version__, jax.__version__, devices[0].client.platform_version, devices, options]
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    text = lowered.as_text()
    digest = hashlib.sha256(repr((setting, flags, lowered.in_tree, text)).encode()).hexdigest()
    if digest not in _in_memory:
        path = _path(digest, devices)
        program = path and _load(path, devices)
        if not program:
            started = time.perf_counter()
            program = lowered.compile(dict(options))
            compile_times.append(time.perf_counter() - started)
            if path and compile_times[-1] > _WORTH_KEEPING_SECONDS:
                _store(program, path)
            if len(text) > _LARGE_TEXT:  # What the compiler has freed stays in its threads' heaps, which no run reuses.
                trim_heap()
        _in_memory[digest] = program
    return _in_memory[digest]


def _path(digest: str, devices: Sequence[Any]) -> Path | None:
    # Hosts with GPUs tune a program together, so one that loaded it would leave the others waiting.
    is_shared = devices[0].platform == "gpu" and len({device.process_index for device in devices}) > 1
    if is_shared or jax.config.jax_compilation_cache_dir or not jax.config.jax_enable_compilation_cache:
        return None
    folder = cache_folder("jax")
    with suppress(jax.errors.JaxRuntimeError):  # A plug-in that cannot describe its hardware gets no cache.
        return folder and folder / f"{digest}-{private.fingerprint(devices):x}-{jax.process_index()}"
    return None


def _load(path: Path, devices: Sequence[Any]) -> Any:
    with suppress(Exception):  # An entry that is missing or damaged is compiled and written again.
        data = path.read_bytes()
        if hashlib.sha256(data[32:]).digest() == data[:32]:
            os.utime(path)
            return serialize_executable.deserialize_and_load(*pickle.loads(data[32:]), devices[0].client, devices)
    return None


def _store(program: Any, path: Path) -> None:
    try:
        data = pickle.dumps(serialize_executable.serialize(program))
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(data).digest() + data)
        os.replace(file.name, path)
        _evict(path.parent)
    except (OSError, ValueError, NotImplementedError, jax.errors.JaxRuntimeError) as error:
        warnings.warn(f"A compiled program cannot be kept in {str(path.parent)!r} ({error}).", stacklevel=1)


def _evict(folder: Path) -> None:
    """Drop the entries that have gone unused for longest."""
    with suppress(FileNotFoundError):  # Another process is doing the same.
        total = 0
        for status, entry in sorted(((e.stat(), e) for e in folder.iterdir()), key=lambda pair: -pair[0].st_mtime):
            total += status.st_size
            if total > MAX_BYTES:
                entry.unlink()
