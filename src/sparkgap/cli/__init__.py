"""The `sparkgap` command. Each subcommand's module loads only when it runs, since torch takes seconds to import."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module, metadata

from sparkgap.backends import catalogue

_TARGET = "FILE.py:FUNCTION, which returns the module and a batch, loader or data module"


class CommandError(Exception):
    """A failure that the user can fix, shown without a traceback."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return int(import_module(f"{__name__}.{arguments.command}").main(arguments))
    except CommandError as error:
        print(f"sparkgap {arguments.command}: {error}", file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sparkgap", description="PyTorch Lightning on XLA devices, Intel Gaudi and TorchTPU."
    )
    parser.add_argument("--version", action="version", version=f"sparkgap {metadata.version('sparkgap')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands.add_parser("demo", help="train a small CNN on handwritten digits, with and without replay")
    devices = commands.add_parser("devices", help="show every backend, and why it is not usable if it is not")
    devices.add_argument("--json", action="store_true", help="print a JSON list")
    _add_doctor(commands.add_parser("doctor", help="check the installation, or your model, against the CPU"))
    run = commands.add_parser(
        "run",
        help="run an unchanged script after sparkgap.register()",
        usage="sparkgap run [-h] [--accelerator NAME] script.py [args ...]",
    )
    run.add_argument(
        "--accelerator",
        default="auto",
        choices=("auto", *catalogue.DEVICES, "cpu", "cuda", "gpu", "mps"),
        metavar="NAME",
        help='what accelerator="auto" means in the script: one of %(choices)s',
    )
    run.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
    _add_preflight(commands.add_parser("preflight", help="ask the TPU compiler whether a training step fits"))
    return parser


def _add_doctor(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit code is 0 if the device agrees with the CPU, 1 if it does not, and 2 without a verdict."
    parser.add_argument("target", nargs="?", help=f"{_TARGET}. Without it, the installation is checked")
    parser.add_argument("--steps", type=int, help="how many batches to train the module on (default: 5)")


def _add_preflight(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit code is 0 if the step fits on every slice, 1 if it does not, and 2 after an error."
    parser.add_argument("target", help=_TARGET)
    parser.add_argument("--tpu", action="extend", nargs="+", help="slices to compare, such as v5e-8 (default: v5e-1)")
    parser.add_argument("--precision", default="32-true", help="32-true (the default), bf16-true or bf16-mixed")
    parser.add_argument("--sharding", default="data", help="data (the default) or fsdp")
    parser.add_argument("--mesh", help="as for XLAStrategy, in JSON")
    parser.add_argument("--rules", help="as for XLAStrategy, in JSON")
    parser.add_argument("--split-batches", action="store_true", help="the batch is per host, not per chip")
    parser.add_argument("--max-batch-size", action="store_true", help="search for the largest batch that fits")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds for tracing and for each compile")
    parser.add_argument("--json", action="store_true", help="print a JSON object, or a list for several slices")
