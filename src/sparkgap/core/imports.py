"""Import a device's library, which happens after the user has seeded."""

import random
import sys
from importlib import import_module
from types import ModuleType

import numpy as np
import torch


def import_without_draws(name: str) -> ModuleType:
    """Leave the global generators as they were. JAX, for one, draws from NumPy's as it loads."""
    if sys.modules.get(name):
        return import_module(name)
    of_python, of_numpy, of_torch = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    try:
        return import_module(name)
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        torch.set_rng_state(of_torch)
