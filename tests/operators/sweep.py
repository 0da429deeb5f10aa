"""Compare an engine with the CPU on torch's own samples of operators and modules. See docs/operators.md."""

import argparse
import fnmatch
import json
import random
import sys
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import cases
import checks
import engines
import torch
import workers

VERDICTS = ("crashed", "wrong", "refused")


def serve(backend, jobs):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with engines.running(backend) as runtime:
        for name, kind in jobs:
            yield checks.check(runtime, name, kind)


def verdict(outcome):
    return next((word for word in VERDICTS if outcome.get(word)), "right")


def listed_refusals(engine):
    lines = (Path(__file__).parent / f"refused-{engine}.txt").read_text().splitlines()
    rows = [line.partition("#")[0].split() for line in lines]
    return {(row[0], kind) for row in rows if row for kind in row[1:]}


def faults(outcomes, listed, least_right):
    """One line for each reason to fail."""
    for (name, kind), outcome in outcomes.items():
        word, is_listed = verdict(outcome), (name, kind) in listed
        if word in ("crashed", "wrong") or (word == "refused" and not is_listed):
            yield f"{name} {kind}: {word} in {len(outcome[word])} of {outcome.get('calls', 1)}: {outcome[word][0]}"
        elif word == "right" and is_listed:
            yield f"{name} {kind}: no longer refused, so take it off the list"
    for name, kind in sorted(listed):
        if name not in cases.ENTRIES or kind not in cases.KINDS:
            yield f"{name} {kind}: does not exist, so take it off the list"
    floats = [outcomes.get((name, "float32")) for name in cases.ENTRIES if name in cases.OPERATORS]
    if all(floats):
        words = [verdict(outcome) for outcome in floats if outcome.get("calls", 1)]
        if words.count("right") < least_right * len(words):
            yield f"only {words.count('right')} of {len(words)} operators are right in float32"


def totals(outcomes):
    columns = ("entries", "calls", "right", "on host", *reversed(VERDICTS))
    rows = {}
    for (name, kind), outcome in outcomes.items():
        if outcome.get("calls", 1):
            row = rows.setdefault(("operators" if name in cases.OPERATORS else "modules", kind), Counter())
            row.update({"entries": 1, "calls": outcome.get("calls", 0), verdict(outcome): 1})
            row["on host"] += verdict(outcome) == "right" and bool(outcome["host"])
    yield f"{'':20}" + "".join(f"{column:>9}" for column in columns)
    for key in sorted(rows, key=lambda key: (key[0] == "modules", cases.KINDS.index(key[1]))):
        yield f"{' '.join(key):20}" + "".join(f"{rows[key][column]:9}" for column in columns)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="such as roll, 'linalg.*' or nn.GRU; all by default")
    parser.add_argument("--kinds", nargs="+", default=cases.KINDS, choices=cases.KINDS)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--slice", type=int, metavar="N", help="only N pairs of a name and a kind, drawn by --seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--results", type=Path, help="keep all details here, and skip what it shows to have passed")
    options = parser.parse_args(arguments)
    for pattern in options.names:
        if not fnmatch.filter(cases.ENTRIES, pattern):
            parser.error(f"no operator or module is named {pattern!r}")
    names = [name for name in cases.ENTRIES if any(fnmatch.fnmatchcase(name, each) for each in options.names)]
    jobs = [(name, kind) for name in names for kind in options.kinds]
    if options.slice:
        jobs = random.Random(options.seed).sample(jobs, min(options.slice, len(jobs)))

    engine, backend = engines.load()
    listed, earlier = listed_refusals(engine), {}
    if options.results and options.results.exists():
        earlier = {tuple(job): outcome for job, outcome in map(json.loads, options.results.read_text().splitlines())}
    outcomes = {job: earlier[job] for job in jobs if job in earlier and verdict(earlier[job]) == "right"}
    for job, outcome in workers.run(partial(serve, backend), [j for j in jobs if j not in outcomes], options.workers):
        outcomes[job] = outcome
        if options.results:
            with options.results.open("a") as file:
                print(json.dumps([job, outcome]), file=file)
    found = list(faults(outcomes, listed, engines.LEAST_RIGHT[engine]))
    print(*found, *totals(outcomes), sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
