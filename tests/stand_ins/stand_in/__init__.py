"""What the two vendor stand-ins share. Each vendor's folder links to this package.

`events` lists what this process has asked of the vendor, in order:

    claim:<id>                    Gaudi: the module id. TorchTPU: the local rank, or "all" outside a job.
    mark_step                     Gaudi, in lazy mode only.
    synchronize                   Gaudi only.
    compile                       One for each graph that reaches the vendor's compile backend.
    init_process_group:<backend>  One for each group, so `new_group` adds one too.
"""

import os

events = []


def device_count():
    """The number of cards or chips in the host."""
    return int(os.environ.get("STAND_IN_DEVICES", "4"))
