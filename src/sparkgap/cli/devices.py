"""`sparkgap devices`: what each backend finds on this host."""

import argparse
import json
from contextlib import ExitStack
from dataclasses import asdict, dataclass

from sparkgap.backends import catalogue
from sparkgap.backends.base import Backend
from sparkgap.cluster import libtpu
from sparkgap.core.environment import variable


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
        whose = "of host memory" if self.memory_is_hosts else "each"
        memory = f"{self.memory_bytes / 2**30:.1f} GiB {whose}" if self.memory_bytes else "no memory figures"
        return f"{self.name:<11}usable: {self.count} x {self.kind}, {memory}"


def survey() -> list[Finding]:
    """Start each backend. Of a TPU it starts one chip, since a whole host of a pod would wait for the others."""
    backends = catalogue.backends()
    findings: list[Finding] = []
    started = None
    for backend, count in zip(backends, [backend.count() for backend in backends], strict=True):
        # torch takes one kind of accelerator in a process, so a second would break backward passes on the first.
        findings.append(_examine(backend, count, may_start=started in (None, backend.device_type)))
        started = started or (backend.device_type if findings[-1].usable else None)
    return findings


def best(findings: list[Finding]) -> Finding | None:
    """A chip that is attached and does not work must not pass on the strength of another backend."""
    finding = next((finding for finding in findings if finding.count), None)
    return finding if finding and finding.usable else None


def main(arguments: argparse.Namespace) -> int:
    findings = survey()
    print(json.dumps(list(map(asdict, findings)), indent=2) if arguments.json else "\n".join(map(str, findings)))
    return 0


def _examine(backend: Backend, count: int, may_start: bool) -> Finding:
    finding = Finding(backend.name, count=count)
    try:
        backend.require()
        if not may_start:
            return Finding(backend.name, usable=True, count=count, kind=backend.kind())
        with ExitStack() as stack:
            for name, value in libtpu.alone(1).items():
                stack.enter_context(variable(name, value))
            # Only starting a chip shows whether another process holds it.
            device = backend.start()
        finding.kind, memory = backend.kind(), backend.memory(device.device)
    except Exception as error:
        finding.reason = str(error).strip().partition("\n")[0]
    else:
        # Some plug-ins can count only once they have started.
        finding.usable, finding.count = True, max(count, backend.count())
        if memory:
            finding.memory_bytes, finding.memory_is_hosts = memory.limit, memory.of_host
    return finding
