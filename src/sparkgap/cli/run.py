"""`sparkgap run`: a script, in this very process, so that its exit code and its signals need no forwarding."""

import argparse
import os
import runpy
import sys

import sparkgap
from sparkgap.backends import catalogue
from sparkgap.cli import CommandError
from sparkgap.core import environment


def main(arguments: argparse.Namespace) -> int:
    command = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not command:
        raise CommandError("no script was given. Run: sparkgap run [--accelerator NAME] script.py [args ...]")
    script = command[0]
    if not os.path.isfile(script):
        raise CommandError(f"{script!r} is not a file. Give the path of a Python script.")
    sparkgap.register()
    catalogue.meaning_of_auto = arguments.accelerator
    environment.script_runner[:] = ["-m", "sparkgap", "run", "--accelerator", arguments.accelerator, "--"]
    sys.argv = command
    sys.path[0] = os.path.dirname(os.path.realpath(script))  # As `python script.py` has it.
    runpy.run_path(script, run_name="__main__")
    return 0
