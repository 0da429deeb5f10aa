"""Make processes on XLA's CPU backend, which forms no runtime of several, pass for the hosts of a pod.

Only torch_xla's answers are faked. Each process really has all devices, and so runs the whole global program.
"""

import torch_xla
from torch import distributed

from sparkgap.cluster.hosts import Hosts


def pretend(index, devices_of_hosts):
    """Call this before sparkgap loads torch_xla. Returns a list that notes the shards which this host is asked for."""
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
