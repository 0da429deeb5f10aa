"""sparkgap against its peers on XLA's CPU backend. Exits with 1 if final losses disagree or a target is missed."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import timing
from timing import Entry, Target
from workloads import NAMES

Results = dict[str, dict[str, timing.Figures]]

OTHER_ENGINE = "sparkgap-torch_xla"
ENGINES = ("sparkgap", OTHER_ENGINE)
USUAL = (*ENGINES, "jax", "stock", "cpu", "inductor")
CONTENDERS = (*USUAL, "openxla", "hand-written", "program", "looped-program")
PAIR = ("sparkgap", "stock")
MODELS = ("distilgpt2", "resnet18")
PLAN = {
    **dict.fromkeys(NAMES, (CONTENDERS, 80)),
    **dict.fromkeys(MODELS, (PAIR, 20)),
    **dict.fromkeys(("encoder", "mobile"), ((*PAIR, "cpu"), 20)),
    "manual-mlp": ((*PAIR, OTHER_ENGINE), 80),
    "manual-deep": ((*PAIR, OTHER_ENGINE), 40),
}
"""The contenders and the number of steps for each workload."""

OVER_STOCK = {"mlp": 4.0, "deep": 12.0, "gpt": 2.2, "cnn": 2.7, **dict.fromkeys(MODELS, 1.3)}
AHEAD_OF = {"deep": ("cpu", "inductor"), **dict.fromkeys(("gpt", "cnn"), ("jax", "cpu", "inductor"))}
OVER_PROGRAM = {"deep": 2.0, "gpt": 1.15}
MEANS = {OTHER_ENGINE: 1.0, "stock": 8.0, "jax": 1 / 1.2}
"""The least geometric mean of the speed over each of these."""
LOSS_TOLERANCE = 1e-3


def targets(results: Results) -> Iterator[Target]:
    for workload, figures in results.items():
        ours, stock = figures["sparkgap"], figures.get("stock")
        # The program alone repeats its first learning rate, so its loss is another.
        losses = [other.losses for name, other in figures.items() if "program" not in name]
        # ResNet magnifies rounding. By its last step, the CPU's own loss varies by 0.002 with the number of threads.
        step = 2 if workload == "resnet18" else -1
        error = max(abs(other[step] - ours.losses[step]) for other in losses)
        yield Target(f"{workload}: largest difference of final losses", error, most=LOSS_TOLERANCE)
        for peer in filter(figures.__contains__, (*AHEAD_OF.get(workload, ()), "openxla", "hand-written")):
            yield Target(f"{workload}: speed, over that of {peer}", figures[peer].over(ours), least=1.0)
        if stock is None:
            continue
        gain = stock.over(ours)
        yield Target(f"{workload}: speed, over stock's", gain, least=OVER_STOCK.get(workload, 1.0))
        if workload in NAMES:
            yield Target(f"{workload}: time to step 10, over stock's", ours.tenth_step_s / stock.tenth_step_s, most=1.0)
        if workload in OVER_PROGRAM and "program" in figures:
            slack = ours.over(figures["program"])
            yield Target(f"{workload}: step time, over the program's alone", slack, most=OVER_PROGRAM[workload])
        if workload in MODELS:
            yield Target(f"{workload}: peak memory, over stock's", ours.peak_mb / stock.peak_mb, most=0.7)
    if results.keys() >= {"deep", "manual-deep"}:
        slack = results["manual-deep"]["sparkgap"].step_ms / results["deep"]["sparkgap"].step_ms
        yield Target("manual-deep: step time, over deep's", slack, most=2.5)
    for peer, least in MEANS.items():
        if all(peer in results.get(name, ()) for name in NAMES):
            gains = (results[name][peer].over(results[name]["sparkgap"]) for name in NAMES)
            yield Target(f"geometric mean of the speed over {peer}", statistics.geometric_mean(gains), least)


def unpack(commit: str, folder: Path) -> Path:
    """Return a folder from which sparkgap imports as it was at the commit."""
    command = ["git", "archive", "--end-of-options", commit, "src"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True)
    if archive.returncode:
        raise ValueError(f"--against {commit!r} names no commit with a src folder. Pass one from `git log`.")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "src"


def against(results: Results, names: Iterable[str]) -> Iterator[str]:
    for name in names:
        gains = {workload: each[name].over(each["sparkgap"]) for workload, each in results.items()}
        mean = statistics.geometric_mean(gains.values())
        listed = ", ".join(f"{workload} {gain:.3f}x" for workload, gain in gains.items())
        yield f"Speed over {name}: {listed}; geometric mean {mean:.3f}x"


def draw(results: Results, path: Path) -> None:
    from matplotlib import pyplot, rc_context

    shown = [name for name in NAMES if name in results]
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "sparkgap"}):
        figure, (panels,) = pyplot.subplots(1, len(shown), figsize=(10, 3), sharey=True, squeeze=False)
        for panel, workload in zip(panels, shown, strict=True):
            times = {name: figures.step_ms for name, figures in reversed(results[workload].items())}
            colours = ["#d9480f" if name == "sparkgap" else "#adb5bd" for name in times]
            panel.bar_label(panel.barh(list(times), list(times.values()), color=colours), fmt="%.1f", padding=2)
            panel.set(title=workload, xticks=[], xlim=(0, 1.3 * max(times.values())))
            panel.spines[["top", "right", "bottom"]].set_visible(False)
        figure.suptitle("Milliseconds per step on XLA's CPU backend (shorter is faster)")
        figure.tight_layout()
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(PLAN)}")
    parser.add_argument("--runs", type=int, default=5, help="runs of each contender")
    peers = parser.add_mutually_exclusive_group()
    peers.add_argument("--peers", nargs="*", choices=list(CONTENDERS), help="compare with stock and these alone")
    peers.add_argument("--no-peers", action="store_true", help="time only sparkgap's two engines")
    parser.add_argument("--against", nargs="+", default=[], metavar="COMMIT", help="add sparkgap as at each commit")
    parser.add_argument("--chart", type=Path, help="write a chart to this file")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in PLAN]:
        parser.error(f"{unknown[0]!r} is no workload. Choose from {', '.join(PLAN)}.")
    with tempfile.TemporaryDirectory() as folder:
        try:
            sources = {f"sparkgap@{at}": unpack(at, Path(folder, str(i))) for i, at in enumerate(arguments.against)}
        except ValueError as error:
            parser.error(str(error))
        results = measure(arguments, sources)
    checked = list(targets(results))
    print("", *checked, *against(results, sources), sep="\n")
    if arguments.chart:
        draw(results, arguments.chart)
    return 0 if all(target.is_met for target in checked) else 1


def measure(arguments: argparse.Namespace, sources: dict[str, Path]) -> Results:
    print("| Workload | Contender | ms per step | Host ms | Speed over stock | Tenth step, s | End, s | Peak MB |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    results: Results = {}
    for workload in arguments.workloads or (
        NAMES if arguments.no_peers else [name for name in PLAN if name != "resnet18"]
    ):
        names, steps = PLAN[workload]
        chosen = [name for name in names if name in (USUAL if arguments.peers is None else (*PAIR, *arguments.peers))]
        entries = {name: Entry(name, workload) for name in (ENGINES if arguments.no_peers else chosen)}
        entries |= {name: Entry("sparkgap", workload, source) for name, source in sources.items()}
        results[workload] = timing.take_turns(entries, steps, arguments.runs)
        stock = results[workload].get("stock")
        if stock and workload in NAMES:
            pair = {name: results[workload][name] for name in PAIR}
            results[workload] |= timing.with_median_starts(pair, workload, arguments.runs)
        for name, each in results[workload].items():
            gain = f"{stock.over(each):.1f}x" if stock else ""
            start = "" if name == "jax" else f"{each.tenth_step_s:.2f}"  # It would include the trial of settings.
            row = (
                f"{each.step_ms:.2f}",
                f"{each.host_ms:.2f}",
                gain,
                start,
                f"{each.end_s:.2f}",
                f"{each.peak_mb:.0f}",
            )
            print(f"| {workload} | {name} | {' | '.join(row)} |")
        sys.stdout.flush()
    return results


if __name__ == "__main__":
    sys.exit(main())
