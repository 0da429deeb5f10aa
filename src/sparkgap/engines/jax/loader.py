"""Import JAX safely, and explain every known way in which that fails."""

import functools
import os
from importlib import metadata

import torch
from packaging.version import Version

from sparkgap.core.imports import import_without_draws

TORCH = ((2, 11), (2, 14))
JAX = ((0, 10), (0, 11))
"""The first and the last minor version."""


@functools.cache
def objection() -> str | None:
    """Why this engine cannot be used with the installed packages."""
    try:
        versions = {"jax": metadata.version("jax"), "torch": str(torch.__version__)}
    except metadata.PackageNotFoundError:
        return "jax is not installed"
    for (name, found), (first, last) in zip(versions.items(), (JAX, TORCH), strict=True):
        if not first <= Version(found).release[:2] <= last:
            return "the JAX engine needs {} {}.{} to {}.{} and found {}".format(name, *first, *last, found)
    return None


@functools.cache
def load() -> None:
    """Where no chip is attached, the import keeps libtpu from the metadata host. It starts no device."""
    jax = import_without_draws("jax")
    from sparkgap.engines.jax import private

    count = os.environ.get("CPU_NUM_DEVICES")
    if count and not (count.isdecimal() and int(count) > 0):
        raise RuntimeError(f"CPU_NUM_DEVICES={count!r} is not valid. Set it to a positive number, or unset it.")
    if count and not private.has_started():
        jax.config.update("jax_num_cpu_devices", int(count))
