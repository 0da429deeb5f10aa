"""Replay through a vendor's compiler, with inductor on the CPU in its place. Exits with 1 on a missed target.

The device is the tests' stand-in for each vendor, whose memory is the host's.
"""

import sys

import timing
from timing import Target

WORKLOAD, STEPS, RUNS = "deep", 80, 3
PEERS, VENDORS = ("cpu", "inductor"), ("hpu", "torch_tpu")


def main() -> int:
    figures = timing.take_turns([*PEERS, *(f"replay-{vendor}" for vendor in VENDORS)], WORKLOAD, STEPS, RUNS)
    print("| Contender | ms per step | Tenth step, s |\n|---|--:|--:|")
    for name, each in figures.items():
        print(f"| {name} | {each.step_ms:.2f} | {each.tenth_step_s:.1f} |")
    peer, targets = figures["inductor"], []
    for vendor in VENDORS:
        ours = figures[f"replay-{vendor}"]
        targets.append(Target(f"{vendor}: speed over torch.compile(model)", peer.step_ms / ours.step_ms, least=1.3))
        targets.append(Target(f"{vendor}: gap between the final losses", abs(peer.loss - ours.loss), most=1e-3))
    print("", *targets, sep="\n")
    return 0 if all(target.is_met for target in targets) else 1


if __name__ == "__main__":
    sys.exit(main())
