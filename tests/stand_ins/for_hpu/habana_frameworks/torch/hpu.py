import contextlib
import os
import warnings

import stand_in
import torch
from stand_in.device import HostDevice

device_count = stand_in.device_count


def _acquire():
    if not device_count():
        raise RuntimeError("Device acquire failed: no card")
    return os.environ.get("HLS_MODULE_ID", "any")


_card = HostDevice("hpu", _acquire, keeps_mutations=True)


_initialized = False


def _lazy_init():
    global _initialized
    _card.claim()
    _initialized = True


def _check(device):
    _lazy_init()
    device = torch.device("hpu", device) if isinstance(device, int) else torch.device(device or "hpu")
    if device.type != "hpu":
        raise ValueError(f"Expected a hpu device, but got: {device}")
    if device.index:
        raise AssertionError("Invalid device id")


def is_available():
    return device_count() > 0


def is_initialized():
    return _card.claimed is not None


Stream, Event = torch.Stream, torch.Event
current_stream = torch.accelerator.current_stream


def device(device):
    _check(device)
    return contextlib.nullcontext()


def stream(stream):
    return contextlib.nullcontext()


def current_device():
    _card.claim()
    return 0


def synchronize():
    _card.claim()


def get_device_name(device=None):
    if not is_available():
        warnings.warn("Device not available", stacklevel=2)
        return ""
    _check(device)
    return "GAUDI2"


def memory_stats(device=None):
    _check(device)
    usage = _card.usage
    active = usage.allocations - usage.frees
    return {
        **{"Limit": usage.limit, "InUse": usage.in_use, "MaxInUse": usage.peak, "MaxAllocSize": usage.largest},
        **{"NumAllocs": usage.allocations, "NumFrees": usage.frees, "ActiveAllocs": active},
        **{"TotalSystemAllocs": usage.allocations, "TotalSystemFrees": usage.frees, "TotalActiveAllocs": active},
    }


def get_rng_state(device="hpu"):
    _check(device)
    return _card.generator.get_state()


def set_rng_state(state, device="hpu"):
    _check(device)
    _card.generator.set_state(state)


def manual_seed_all(seed):
    _card.generator.manual_seed(seed)
