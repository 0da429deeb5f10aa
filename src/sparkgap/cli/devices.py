"""`sparkgap devices`: what each backend finds on this host."""

import argparse
import json
from dataclasses import asdict, dataclass

from sparkgap.backends.base import Backend
from sparkgap.backends.eager import EagerBackend
from sparkgap.backends.hpu import HPUBackend
from sparkgap.backends.torch_tpu import TorchTPUBackend
from sparkgap.backends.xla import TPUBackend, XLABackend


@dataclass
class Finding:
    name: str
    usable: bool = False
    reason: str | None = None
    count: int = 0
    kind: str | None = None
    memory_bytes: int | None = None
    """The limit of one device."""
    memory_is_hosts: bool | None = None

    def __str__(self) -> str:
        if not self.usable:
            return f"{self.name:<11}not usable: {self.reason}"
        memory = f"{(self.memory_bytes or 0) / 2**30:.1f} GiB" + (
            " of host memory" if self.memory_is_hosts else " each"
        )
        return f"{self.name:<11}usable: {self.count} x {self.kind}, {memory}"


def survey() -> list[Finding]:
    return [_examine(backend) for backend in (TPUBackend(), TorchTPUBackend(), HPUBackend(), XLABackend())]


def main(arguments: argparse.Namespace) -> int:
    findings = survey()
    print(json.dumps(list(map(asdict, findings)), indent=2) if arguments.json else "\n".join(map(str, findings)))
    return 0


def _examine(backend: Backend) -> Finding:
    finding = Finding(backend.name, count=backend.count())
    try:
        backend.require()
        # Only starting a chip shows whether another process holds it.
        device = backend.start(None) if isinstance(backend, EagerBackend) else backend.start(0)
        finding.kind, memory = backend.kind(), backend.memory(device.device)
    except Exception as error:
        finding.reason = str(error).strip().partition("\n")[0]
    else:
        finding.usable, finding.count = True, backend.count()
        finding.memory_bytes, finding.memory_is_hosts = memory.limit, memory.of_host
    return finding
