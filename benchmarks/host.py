"""How host time grows with a step's size, and what the cache of programs saves. Exits with 1 on a missed target."""

import sys

import timing
from timing import Entry, Target

STEPS = 600
PAIRS = (("tensors-50", "tensors-500"), ("logs-20", "logs-200"))


def main() -> int:
    targets = []
    for small, large in PAIRS:
        less, more = timing.take_turns({name: Entry("sparkgap", name) for name in (small, large)}, STEPS, 1).values()
        print(f"Host ms per step: {small} {less.host_ms:.2f}, {large} {more.host_ms:.2f}", flush=True)
        growth = timing.ratio(more.host_turns_ms, less.host_turns_ms)
        targets.append(Target(f"{large}: host time, over that of {small}", growth, most=2.5))
    targets.append(
        Target("deep: time to step 10, with a warm cache over a cold one", timing.warm_share("deep"), most=0.6)
    )
    print("", *targets, sep="\n")
    return 0 if all(target.is_met for target in targets) else 1


if __name__ == "__main__":
    sys.exit(main())
