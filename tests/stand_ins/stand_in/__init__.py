"""What the stand-ins for Intel Gaudi and TorchTPU share: a host-backed torch device, and collectives for it.

The vendors' Python interfaces are in the folders beside this one. They follow gaudi-pytorch-bridge 1.19 and torch_tpu
0.2.0, except that Gaudi defaults to eager mode, as it does from 1.21. They model no lazy graphs, asynchrony or missing
operators. STAND_IN_DEVICES sets the number of cards or chips.

`events` lists what this process has asked of the vendor, in order:

    claim:<id>                    Gaudi: the module id. TorchTPU: the local rank, or "all" outside a job.
    mark_step                     Gaudi, in lazy mode only.
    compile                       One for each graph that reaches the vendor's compile backend.
    compile dynamic               The same, for a graph with symbolic sizes.
    all_reduce                    One for each reduction on the device.
    reduce_scatter                One for each, on the device.
    trace [<options>]             One for each time that a profiler traces the device.
    init_process_group:<backend>  One for each group, so `new_group` adds one too.
"""

import os

events = []
loaded = None
"""The `HostDevice` of this process, with its counts of operators and launches."""


def device_count():
    """The number of cards or chips in the host."""
    return int(os.environ.get("STAND_IN_DEVICES", "4"))
