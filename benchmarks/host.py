"""How host time grows with a step's size, and what the cache of programs saves. Exits with 1 on a missed target."""

import statistics
import sys

import contenders  # noqa: F401  # It keeps XLA's libraries off the metadata host.
import timing
from timing import Target

STEPS, RUNS = 150, 3
PAIRS = (("tensors-50", "tensors-500"), ("logs-20", "logs-200"))


def main() -> int:
    targets = []
    for small, large in PAIRS:
        rounds = [[timing.run_once("sparkgap", name, STEPS).host_ms for name in (small, large)] for _ in range(RUNS)]
        less, more = map(statistics.median, zip(*rounds, strict=True))
        print(f"Host ms per step: {small} {less:.2f}, {large} {more:.2f}", flush=True)
        targets.append(Target(f"{large}: host time, over that of {small}", more / less, most=2.5))
    targets.append(
        Target("deep: time to step 10, with a warm cache over a cold one", timing.warm_share("deep"), most=0.6)
    )
    print("", *targets, sep="\n")
    return 0 if all(target.is_met for target in targets) else 1


if __name__ == "__main__":
    sys.exit(main())
