"""`sparkgap doctor FILE.py:FUNCTION`: the user's own module on the device, against the CPU."""

import sys
import textwrap
import traceback
from typing import Any
from unittest import mock

from sparkgap.cli import CommandError, devices, output
from sparkgap.cli.target import Target
from sparkgap.comparison.gaps import LIMIT
from sparkgap.comparison.verdict import Comparison, DeviceFailed, Unfit, Verdict
from sparkgap.dry_run.call import check_subject

DEFAULT_STEPS = 5


def check(text: str, steps: int | None) -> int:
    steps = DEFAULT_STEPS if steps is None else steps
    if steps < 1:
        raise CommandError(f"--steps {steps} is too few. Pass 1 or more, or leave it out for {DEFAULT_STEPS}.")
    with mock.patch.object(sys, "dont_write_bytecode", True):  # No __pycache__ in the user's folder.
        target = Target(text)
        finding = _device()
        output.quieten_lightning()
        print(f"{text} on {finding.name} ({finding.kind}), against the CPU, for {steps} steps", flush=True)
        try:
            verdict = Comparison(lambda: _built(target), finding.name, steps).verdict()
        except (Unfit, DeviceFailed) as error:
            if error.__cause__:
                traceback.print_exception(error.__cause__)
            if isinstance(error, Unfit):
                raise CommandError(str(error)) from error
            print(f"\nFAILED: it trains on the CPU, but the device raises {error}")
            return 1
    print(_figures(verdict))
    if verdict.doubt:
        print(f"UNDECIDED: {verdict.doubt} {verdict.culprit or ''}".rstrip())
        return 2
    print(
        f"FAILED: the device differs from the CPU. {verdict.culprit}"
        if verdict.culprit
        else "The device agrees with the CPU."
    )
    return 1 if verdict.culprit else 0


def _device() -> devices.Finding:
    findings = devices.survey()
    if finding := devices.best(findings):
        return finding
    raise CommandError("\n  ".join(["there is no usable device to check.", *map(str, findings)]))


def _built(target: Target) -> tuple[Any, Any]:
    module, data = target.build()
    try:
        check_subject(module, data, "The doctor")
    except TypeError as error:
        raise CommandError(str(error)) from error
    return module, data


def _figures(verdict: Verdict) -> str:
    device, cpu = 1000 * verdict.device_seconds, 1000 * verdict.cpu_seconds
    lines = [
        f"  {'largest gap':<16}{verdict.gap}, limit {LIMIT:g}",
        f"  {'time per step':<16}{device:.1f} ms on the device, {cpu:.1f} ms on the CPU",
    ]
    if verdict.has_same_draws and not verdict.doubt:
        lines.append(f"  {'random draws':<16}the same on both sides")
    if verdict.report:
        lines += ["", "Report", textwrap.indent(str(verdict.report), "  ")]
    return "\n".join([*lines, ""])
