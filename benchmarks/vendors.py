"""Replay through a vendor's compiler, with inductor on the CPU in its place. Exits with 1 on a missed target."""

import sys

import timing
from timing import VENDORS, Entry, Target

WORKLOAD, STEPS, PEER = "deep", 900, "inductor"


def main() -> int:
    figures = timing.take_turns({name: Entry(name, WORKLOAD) for name in ("cpu", PEER, *VENDORS)}, STEPS, runs=1)
    print("| Contender | ms per step |\n|---|--:|")
    for name, each in figures.items():
        print(f"| {name} | {each.step_ms:.2f} |")
    targets = []
    for vendor in VENDORS:
        gain = figures[PEER].over(figures[vendor])
        gap = max(abs(one - other) for one, other in zip(figures[PEER].losses, figures[vendor].losses, strict=True))
        targets.append(Target(f"{vendor}: speed, over that with torch.compile(model)", gain, least=1.3))
        targets.append(Target(f"{vendor}: largest difference of losses", gap, most=1e-3))
    print("", *targets, sep="\n")
    return 0 if all(target.is_met for target in targets) else 1


if __name__ == "__main__":
    sys.exit(main())
