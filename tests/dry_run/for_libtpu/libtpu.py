"""Stands in for libtpu, which JAX imports first. Its slices are CPU devices, and XLA's CPU compiler compiles for them.

STAND_IN_PLATFORM is what the devices call themselves. STAND_IN_ERROR is raised for each of a step's programs.
"""

import os
from types import SimpleNamespace

from wrapt import when_imported

LIMITS = {"v4": 30.75, "v5e": 15.75, "v5p": 95.74, "v6e": 31.25}
"""The GiB that a program may use."""
MOST_CHIPS = 8


def get_library_path():
    return __file__


@when_imported("jax.experimental.topologies")
def _describe_slices(topologies):
    import jax

    jax.config.update("jax_num_cpu_devices", MOST_CHIPS)
    topologies.get_topology_desc = _describe


def _describe(name, platform, **_):
    import jax

    client, platform = _Client(LIMITS[name.partition(":")[0]]), os.environ.get("STAND_IN_PLATFORM", platform)
    return SimpleNamespace(devices=[_Device(device.id, platform, client) for device in jax.devices("cpu")])


class _Device:
    def __init__(self, index, platform, client):
        self.id, self.platform, self.client = index, platform, client


class _Client:
    def __init__(self, limit):
        self.limit = limit

    def compile(self, text, devices, options):
        import jax
        from jax.errors import JaxRuntimeError
        from jaxlib.xla_client import DeviceList

        # Only the program that asks for the limit has no attributes on its arguments.
        if (error := os.environ.get("STAND_IN_ERROR")) and b"tf.aliasing_output" in text:
            raise JaxRuntimeError(error)
        cpus = tuple(jax.devices("cpu")[device.id] for device in devices)
        executable = cpus[0].client.compile_and_load(text, DeviceList(cpus), options)
        stats = executable.get_compiled_memory_stats()
        results = stats.output_size_in_bytes - stats.alias_size_in_bytes
        used = (stats.argument_size_in_bytes + results + stats.temp_size_in_bytes) / 2**30
        if used > self.limit:
            raise JaxRuntimeError(
                f"RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm. Used {used:.2f}G of {self.limit}G hbm.\n"
                f"    program {stats.temp_size_in_bytes / 2**20:.2f}M"
            )
        return executable
