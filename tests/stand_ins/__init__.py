"""Stand-ins for Intel Gaudi and TorchTPU: the vendors' Python interfaces over a host-backed torch device.

A device cannot be unloaded, so each runs in a child process: `in_new_process(code, **GAUDI)`.
STAND_IN_DEVICES sets the number of cards or chips (default 4), and `stand_in.events` records what the child did.

They follow the sources of gaudi-pytorch-bridge 1.19 and torch_tpu 0.2.0, except that Gaudi defaults to eager mode,
as it does from 1.21. They model no lazy graphs, asynchrony, missing operators, or contest for a device.
"""

import os
from pathlib import Path

_HERE = Path(__file__).parent


def _environment(folder):
    return {"PYTHONPATH": os.pathsep.join([str(_HERE / folder), str(_HERE.parent)])}


GAUDI = _environment("gaudi")
TORCH_TPU = _environment("torchtpu")
