"""Make processes on XLA's CPU backend the hosts of a pod. JAX joins them for real.

torch_xla forms no runtime of several, so its answers are faked: each process has all devices, and runs everything.
"""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import engine_kits
import torch
from harness import child_environment
from torch import distributed

from sparkgap.cluster.hosts import Hosts

IS_REAL = engine_kits.DEVICE == "jax"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return str(free.getsockname()[1])


@contextmanager
def started(script, arguments, variables=lambda index: {}, **options):
    """Yields a process for each list of arguments."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, Path(__file__).with_name(script)]
    hosts = [
        subprocess.Popen([*command, *own], env=child_environment(**shared, **variables(index)), **options)
        for index, own in enumerate(arguments)
    ]
    try:
        yield hosts
    finally:
        for host in hosts:
            host.kill()


def join(index, devices_of_hosts):
    """Call this before sparkgap loads the engine. Returns a list that notes the shards which this host uploads."""
    return (_join if IS_REAL else _pretend)(index, devices_of_hosts)


def _join(index, devices_of_hosts):
    import jax

    def from_own_rows(sharding, rows, shape):
        given.append([torch.tensor(rows)])
        return stock(sharding, rows, shape)

    count = len(devices_of_hosts[index])
    os.environ.update(RANK=str(index), WORLD_SIZE=str(len(devices_of_hosts)), CPU_NUM_DEVICES=str(count))
    stock, given = jax.make_array_from_process_local_data, []
    jax.make_array_from_process_local_data = from_own_rows
    return given


def _pretend(index, devices_of_hosts):
    import torch_xla

    vendor, own, count = torch_xla._XLAC, devices_of_hosts[index], len(devices_of_hosts)
    wires = Hosts(index, count, distributed.FileStore("wires", count))
    from_shards, given = vendor._global_tensor_from_cpu_shards, []

    def from_own_shards(shards, *layout):
        """The n-th shard goes to the host's n-th device, whatever the sharding says that device should hold."""
        given.append(shards)
        held = dict(pair for pairs in wires.gather(list(zip(own, shards, strict=True))) for pair in pairs)
        return from_shards([held[device] for device in sorted(held)], *layout)

    vendor._xla_get_process_index = lambda: index
    vendor._xla_get_num_processes = lambda: count
    vendor._xla_get_runtime_devices = lambda: [f"CPU:{device}" for device in own]
    vendor._xla_num_runtime_devices = lambda: len(own)
    vendor._global_tensor_from_cpu_shards = from_own_shards
    return given
