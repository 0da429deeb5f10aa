"""Load the host-backed device. A process can hold one, and must load it before its first backward pass."""

import atexit
import ctypes
import time

import torch

import stand_in
from stand_in import build, events, kernels
from stand_in.compiler import Compiler


class Usage(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("limit", "in_use", "peak", "largest", "allocations", "frees")]


class Work(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("operators", "uploads", "downloads")]


class HostDevice:
    """`acquire` runs at first use. It returns the name of what it took, or raises RuntimeError."""

    def __init__(self, name, acquire, keeps_mutations):
        self.claimed = None
        self._acquire = acquire
        self._callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)(self._claim_for_cpp)

        library = ctypes.CDLL(str(build.shared_library()))
        library.register_device(ctypes.c_bool(name == "hpu"), self._callback)
        if name != "hpu":
            torch.utils.rename_privateuse1_backend(name)
        self._kernels = kernels.register()

        self.generator = torch.Generator(name)
        library.set_default_generator(ctypes.c_void_p(self.generator._cdata))
        library.memory_usage.restype = ctypes.POINTER(Usage)
        self.usage = library.memory_usage().contents
        library.work_done.restype = ctypes.POINTER(Work)
        self.work = library.work_done().contents
        self.compiler = Compiler(self, keeps_mutations)
        stand_in.loaded = self
        # Autograd's thread for the device may still want the GIL, and would abort a Python that is shutting down.
        atexit.register(time.sleep, 0.2)

    def claim(self):
        if self.claimed is None:
            self.claimed = self._acquire()
            events.append(f"claim:{self.claimed}")

    def _claim_for_cpp(self, refusal, capacity):
        # ctypes prints and drops whatever a callback raises, so the message travels in a buffer.
        try:
            self.claim()
        except Exception as error:
            message = (str(error) or repr(error)).encode()[: capacity - 1]
            ctypes.memmove(refusal, message, len(message))
