"""The `sparkgap` command. Each subcommand's module loads only when it runs, since torch takes seconds to import."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module, metadata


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
    parser = argparse.ArgumentParser(prog="sparkgap", description="PyTorch Lightning on XLA devices.")
    parser.add_argument("--version", action="version", version=f"sparkgap {metadata.version('sparkgap')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands.add_parser("demo", help="train a small CNN on handwritten digits, with and without replay")
    return parser
