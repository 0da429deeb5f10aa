"""`sparkgap doctor`: the installation, and a few steps against the CPU, as text for a bug report."""

import argparse
import itertools
import os
import platform
import re
from importlib import metadata

from sparkgap.backends import catalogue
from sparkgap.cli import CommandError, all_devices, checks, devices, model_check, output

_PACKAGES = ("sparkgap", "lightning", "pytorch-lightning", "torch", "torchmetrics", "numpy")
_PRIVATE = re.compile(r"KEY|TOKEN|SECRET|PASSWORD|ADDRESS|HOSTNAME")


def main(arguments: argparse.Namespace) -> int:
    if arguments.target is not None:
        return model_check.check(arguments.target, arguments.steps)
    if arguments.steps is not None:
        raise CommandError(f"--steps {arguments.steps} needs a module to train. Name one, as in train.py:build.")
    _section("Versions", _versions())
    _section("Environment", _environment() or ["no variable that concerns a device is set"])
    on_all_devices = all_devices.check()
    findings = devices.survey()
    _section("Devices", [str(finding) for finding in findings])
    finding = devices.best(findings)
    if finding is None:
        print("FAILED: there is no usable device to check. The reasons are above.")
        return 1

    output.quieten_lightning()
    print(f"Checks on {finding.name} ({finding.kind}), against the CPU")
    failures = 0
    for result in itertools.chain(checks.run_all(finding.name), on_all_devices):
        print(f"  {'ok' if result.passed else 'FAILED':<8}{result.name:<34}{result.detail}", flush=True)
        failures += not result.passed
    print(
        f"\nFAILED: {failures} check(s). Please paste this report into an issue."
        if failures
        else "\nAll checks passed."
    )
    return 1 if failures else 0


def _versions() -> list[str]:
    lines = [f"{'python':<21}{platform.python_version()} on {platform.platform()}"]
    for package in dict.fromkeys([*_PACKAGES, *(name for each in catalogue.backends() for name in each.distributions)]):
        try:
            lines.append(f"{package:<21}{metadata.version(package)}")
        except metadata.PackageNotFoundError:
            lines.append(f"{package:<21}not installed")
    return lines


def _environment() -> list[str]:
    starts = ("TORCHDYNAMO_", *(start for backend in catalogue.backends() for start in backend.variables))
    names = sorted(name for name in os.environ if name.startswith(starts))
    return [f"{name}={'(hidden)' if _PRIVATE.search(name) else os.environ[name]}" for name in names]


def _section(title: str, lines: list[str]) -> None:
    print("\n  ".join([title, *lines]), end="\n\n", flush=True)
