"""Every private name of JAX that the engine uses. tests/contracts pins their behaviour."""

from collections.abc import Sequence
from typing import Any

from jax._src import distributed, hardware_utils, xla_bridge
from jax._src.clusters import cloud_tpu_cluster
from jax._src.lib import xla_client

has_nvidia_gpu = hardware_utils.has_visible_nvidia_gpu


def has_started() -> bool:
    return bool(xla_bridge.backends_are_initialized())


def tpu_chips() -> tuple[int, int]:
    """Count the chips on the PCI bus, without the network, and the devices that each appears as."""
    count, version = hardware_utils.num_available_tpu_chips_and_device_id()
    return count, 2 if version == hardware_utils.TpuVersion.v3 else 1


def pod() -> tuple[str, int] | None:
    """JAX's name for the kind of TPU cluster, and its hosts. With a chip attached, this asks the metadata host."""
    clusters = (cloud_tpu_cluster.GkeTpuCluster, cloud_tpu_cluster.GceTpuCluster)
    return next(((each.name, each.get_process_count()) for each in clusters if each.is_env_present()), None)


def coordinator() -> Any:
    """The client of the key-value service that the processes of a runtime share."""
    return distributed.global_state.client


def fingerprint(devices: Sequence[Any]) -> int:
    """Of the hardware that a compiled program depends on. For the CPU it covers the instruction set."""
    return int(xla_client.get_topology_for_devices(list(devices)).fingerprint())
