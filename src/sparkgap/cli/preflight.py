"""`sparkgap preflight`: the TPU compiler's verdict on a module from a file."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

from sparkgap.cli import CommandError
from sparkgap.cli.target import Target
from sparkgap.dry_run.call import subject
from sparkgap.dry_run.result import Preflight, table
from sparkgap.dry_run.session import Question, Session
from sparkgap.plugins.precision import supported


def main(arguments: argparse.Namespace) -> int:
    try:
        results = _judge(arguments)
    except (ValueError, TypeError, ImportError, RuntimeError, OSError) as error:
        raise CommandError(str(error)) from error
    if arguments.json:
        print(results[0].to_json() if len(results) == 1 else json.dumps(list(map(asdict, results)), indent=2))
    else:
        print(table(results))
    return 0 if all(result.fits for result in results) else 1


def _judge(arguments: argparse.Namespace) -> list[Preflight]:
    layout = (arguments.sharding, _json(arguments, "mesh"), _json(arguments, "rules"), arguments.split_batches)
    names = [name for given in arguments.tpu or ["v5e-1"] for name in given.split(",")]
    questions = [Question(name, supported(arguments.precision, "xla"), *layout) for name in names]
    with Session(arguments.timeout) as session:
        with redirect_stdout(sys.stderr):  # What the user's code prints must not spoil the JSON.
            session.load(*_build(arguments.target))
        if arguments.max_batch_size:
            return [session.search(question, _show_progress) for question in questions]
        return [session.judge(question) for question in questions]


def _json(arguments: argparse.Namespace, name: str) -> Any:
    text = getattr(arguments, name)
    try:
        return None if text is None else json.loads(text)
    except json.JSONDecodeError as error:
        example = {"mesh": '{"data": 4, "model": 2}', "rules": '{"*.qkv.weight": ["model", null]}'}[name]
        raise CommandError(f"--{name} {text!r} is not JSON. Write it like '{example}'.") from error


def _build(text: str) -> tuple[Any, Any]:
    import cloudpickle

    target = Target(text)
    cloudpickle.register_pickle_by_value(target.script)
    built = target.build()
    with target.running():
        return subject(*built)


def _show_progress(result: Preflight) -> None:
    share = result.hbm_bytes / result.hbm_limit_bytes
    verdict = "fits" if result.fits else "does not fit"
    print(
        f"{result.tpu}: batch size {result.batch_size} {verdict} ({share:.0%} of memory)", file=sys.stderr, flush=True
    )
