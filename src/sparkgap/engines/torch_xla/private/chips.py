"""Finding chips and the other hosts, without starting the runtime where that can be done."""

import os
from importlib import import_module
from typing import Any
from unittest import mock

import torch
import torch_xla
from torch_xla import runtime
from torch_xla._internal import tpu
from torch_xla.experimental import plugins

_C = torch_xla._XLAC


def tpu_chips() -> int:
    """Count chips on the PCI bus, without the network."""
    return int(tpu.num_available_chips())


def devices_per_chip() -> int:
    try:
        # It follows from the TPU version, which a TPU VM has from its metadata host.
        return int(tpu.num_logical_cores_per_chip())
    except (OSError, TypeError, KeyError):
        return 1


def has_libtpu() -> bool:
    return bool(torch_xla._found_libtpu)


def plugin_devices() -> int:
    """Ask the selected PJRT plug-in for its chips. A library that is loaded by path has no way to say."""
    if runtime.device_type() not in plugins._plugin_registry:
        return 1
    with mock.patch.dict(os.environ):  # Neuron's count also configures a multi-process launch.
        return int(plugins.default().physical_chip_count())


def runtime_is_started() -> bool:
    return bool(_C._xla_runtime_is_initialized())


def is_mode_fixed() -> bool:
    """Whether torch_xla has settled on SPMD mode or against it, as it does on first use."""
    return bool(_C._xla_get_spmd_config_is_locked())


def keep_scatter_sparse(device: torch.device) -> bool:
    """Have a TPU scatter as the CPU backend does. False if it is too late for that.

    torch_xla reads the variable once, when it first lowers a scatter. Printing a graph lowers it, and runs nothing.
    """
    values = torch.zeros(2, dtype=torch.float32, device=device)
    result = values.scatter(0, torch.zeros(2, dtype=torch.int64, device=device), values)
    with mock.patch.dict(os.environ, XLA_DENSE_SCATTER_FACTOR="0"):
        return " scatter(" in _C._get_xla_tensors_hlo([result])


def own_ordinals() -> list[int]:
    """This host's devices as a mesh numbers them, in the order in which they are given shards."""
    return [int(name.rpartition(":")[2]) for name in _C._xla_get_runtime_devices()]


def host_store() -> Any:
    """Meet the runtime's other processes, and return a key-value store that all of them share."""
    import_module("torch_xla.distributed.xla_backend")
    with mock.patch.dict(os.environ):
        # Process 0 serves the store unless torchrun does. A TPU numbers its processes by the place of their chips,
        # so an address from a launcher may be another host's, and torch_xla looks for the right one only without it.
        is_served_by_torchrun = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if runtime.device_type() == "TPU" and not is_served_by_torchrun and tpu.num_tpu_workers() > 1:
            os.environ.pop("MASTER_ADDR", None)
        os.environ.pop("XLA_USE_DUMMY_STORE", None)  # Such a store holds nothing.
        return next(torch.distributed.rendezvous("xla://"))[0]
