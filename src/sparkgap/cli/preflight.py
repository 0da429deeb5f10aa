"""`sparkgap preflight`: the TPU compiler's verdict on a module from a file."""

import argparse
import json
import os
import sys
import traceback
from contextlib import redirect_stdout
from dataclasses import asdict
from importlib import util
from typing import Any

from sparkgap.cli import CommandError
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


def _build(target: str) -> tuple[Any, Any]:
    import cloudpickle

    path, _, name = target.rpartition(":")
    spec = util.spec_from_file_location("sparkgap_preflight_target", path) if os.path.isfile(path) else None
    if spec is None or spec.loader is None or not name:
        raise CommandError(f"{target!r} does not name a function in a Python file. Write it like train.py:build.")
    script = sys.modules[spec.name] = util.module_from_spec(spec)
    cloudpickle.register_pickle_by_value(script)
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    sys.argv = [path]
    try:
        spec.loader.exec_module(script)
        if not callable(getattr(script, name, None)):
            raise CommandError(f"{path} has no function {name!r}. It should return the module and a batch.")
        built = getattr(script, name)()
        if not isinstance(built, tuple | list) or len(built) != 2:
            raise CommandError(
                f"{name}() returned a {type(built).__name__}. Return the module and a batch, loader or data module."
            )
        return subject(*built)
    except CommandError:
        raise
    except (Exception, SystemExit) as error:  # Python's own exit code, 1, would say that the step does not fit.
        traceback.print_exc()
        raise CommandError(f"{target} failed with {error!r}.") from error


def _show_progress(result: Preflight) -> None:
    share = result.hbm_bytes / result.hbm_limit_bytes
    verdict = "fits" if result.fits else "does not fit"
    print(
        f"{result.tpu}: batch size {result.batch_size} {verdict} ({share:.0%} of memory)", file=sys.stderr, flush=True
    )
