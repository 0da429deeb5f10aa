"""Import torch_xla safely, and explain every known way in which that fails."""

import functools
import importlib
import logging
import os
import sys
import sysconfig
import warnings
from importlib import metadata, util

import torch
from packaging.version import Version

from sparkgap.core import torch_settings
from sparkgap.core.imports import import_without_draws

SUPPORTED = (2, 9)
_SERIES = "{}.{}".format(*SUPPORTED)
ABSENT = "torch_xla is not installed"
COMMAND = f"pip install 'torch=={_SERIES}.*' 'torch_xla=={_SERIES}.*'"
_INSTALL = f"Install sparkgap's `xla` extra, or run: {COMMAND}"
_FAST_EXTREMA = "--xla_cpu_enable_fast_min_max"
_XRT_VARIABLES = ("XRT_TPU_CONFIG", "XRT_DEVICE_MAP", "XRT_WORKERS")


def load() -> None:
    """Import torch_xla, and keep it from the metadata host where no chip is attached."""
    if sys.modules.get("torch_xla") is None:
        _check_not_xrt()
    try:
        _import_without_side_effects()
        importlib.import_module("torch_xla")
    except ImportError as error:
        raise _explain(error) from error
    from sparkgap.engines.torch_xla import private

    _keep_nan_in_extrema(private.chips.runtime_is_started() and private.runtime.device_type() == "CPU")
    if private.chips.tpu_chips() == 0:
        _forbid_metadata_queries()
    if not private.runtime.device_type():
        _check_not_xrt()
        raise RuntimeError(
            "torch_xla has no PJRT device selected, and the old XRT runtime is not supported. "
            "Set PJRT_DEVICE=TPU, or PJRT_DEVICE=CPU to train without a chip."
        )


@functools.cache
def _import_without_side_effects() -> None:
    """Leave torch and logging as they were. If torch_xla was imported earlier, torch's defaults stand in for that."""
    settings = torch_settings.defaults() if sys.modules.get("torch_xla") else torch_settings.current()
    handlers = list(logging.root.handlers)
    try:
        import_without_draws("torch_xla")
    finally:
        torch_settings.apply(settings)
        logging.root.handlers[:] = handlers  # With torch_xla's handler there, the user's basicConfig does nothing.
    from sparkgap.engines.torch_xla.private import patches

    patches.undo()


def _keep_nan_in_extrema(is_too_late: bool) -> None:
    """By default XLA's CPU backend drops NaN in `max`, and so in `relu`, `clamp`, pooling and gradient clipping."""
    flags = os.environ.get("XLA_FLAGS", "")
    if _FAST_EXTREMA in flags:
        return
    os.environ["XLA_FLAGS"] = f"{flags} {_FAST_EXTREMA}=false".strip()
    if is_too_late:
        warnings.warn(
            "XLA's CPU backend was started before sparkgap was, so max, relu and clamp will turn NaN into numbers. "
            f"Make the strategy before any XLA tensor, or set XLA_FLAGS={_FAST_EXTREMA}=false.",
            stacklevel=2,
        )


def _forbid_metadata_queries() -> None:
    # Every Trainer() asks torch_xla for the TPU version, which without these is an HTTP request with no time-out.
    # The first variable alone makes that probe raise a TypeError.
    for name, value in (("TPU_SKIP_MDS_QUERY", "1"), ("TPU_ACCELERATOR_TYPE", "none")):
        if not os.environ.get(name):
            os.environ[name] = value


def objection() -> str | None:
    """Why torch_xla cannot be used. A mismatched binary can abort the process, so this comes before the import."""
    if sys.modules.get("torch_xla") is not None:
        return None
    if "torch_xla" in sys.modules or not util.find_spec("torch_xla"):
        return ABSENT
    try:
        installed = metadata.version("torch_xla")
    except metadata.PackageNotFoundError:
        return None
    if Version(installed).release[:2] != SUPPORTED:
        xrt = ", which defaults to the old XRT runtime" if Version(installed).release < (2, 1) else ""
        return f"sparkgap needs torch_xla {_SERIES} and found {installed}{xrt}"
    if Version(str(torch.__version__)).release[:2] != SUPPORTED:
        return f"torch_xla {installed} needs torch {_SERIES} and found {torch.__version__}"
    return None


def _check_not_xrt() -> None:
    for name in _XRT_VARIABLES:
        if name in os.environ and not os.environ.get("PJRT_DEVICE"):
            raise RuntimeError(
                f"{name}={os.environ[name]!r} configures the old XRT runtime, which torch_xla no longer has. "
                f"Unset {name} and set PJRT_DEVICE=TPU."
            )


def _explain(error: ImportError) -> ImportError:
    if "libpython" in str(error):
        series = sysconfig.get_python_version()
        return ImportError(
            f"torch_xla needs Python's shared library and cannot load it ({error}). On Debian or Ubuntu, run "
            f"`apt install libpython{series}`. With conda, pyenv or uv, add {sysconfig.get_config_var('LIBDIR')} "
            "to LD_LIBRARY_PATH."
        )
    return ImportError(
        f"torch_xla does not load beside torch {torch.__version__} ({error}). The two need the same minor version. "
        f"{_INSTALL}"
    )
