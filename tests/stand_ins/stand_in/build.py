"""Compile device.cpp once for each torch build and each version of the source."""

import fcntl
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import torch

SOURCE = Path(__file__).resolve().parents[1] / "device.cpp"


def shared_library():
    root = Path(torch.__file__).parent
    command = [
        *("g++", "-std=c++20", "-O0", "-shared", "-fPIC", f"-I{root / 'include'}", str(SOURCE)),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"),
    ]
    cache = Path(tempfile.gettempdir(), f"sparkgap-stand-ins-{os.getuid()}")
    cache.mkdir(mode=0o700, exist_ok=True)
    library = cache / f"torch-{torch.__version__}-{hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:16]}.so"
    with open(f"{library}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            # An interrupted build must not leave a file that looks finished.
            partial = library.with_suffix(".partial")
            subprocess.run([*command, "-o", str(partial)], check=True)
            partial.replace(library)
    return library
