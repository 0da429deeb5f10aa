"""All that the sweep knows of an engine. Another engine needs one more line in `BACKENDS`."""

import os
from contextlib import contextmanager
from importlib import import_module

BACKENDS = {"torch_xla": ("sparkgap.backends.xla", "XLABackend")}
# The programs are tiny, so making machine code would cost more than all else. XLA's own passes still run.
_QUICK_COMPILES = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
)


def load(name):
    """Import an engine without starting it, so that the process can still fork."""
    os.environ.setdefault("XLA_FLAGS", _QUICK_COMPILES)
    os.environ.setdefault("XLA_COMPILATION_CACHE_SIZE", "32")  # Thousands of programs use up a process's memory maps.
    module, backend = BACKENDS[name]
    backend = getattr(import_module(module), backend)()
    backend.load()
    return backend


@contextmanager
def running(backend):
    """Yields what has `device`, `upload`, `download` and `new_cpu_operators`, in the state that it has during a fit."""
    runtime = backend.start(0)
    with runtime.activated():
        yield runtime
