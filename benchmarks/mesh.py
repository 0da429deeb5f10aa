"""XLAStrategy against a hand-written SPMD loop, on 4 devices of XLA's CPU backend. Exits with 1 on a missed target."""

import os
import sys

os.environ["CPU_NUM_DEVICES"] = "4"

import timing
from speed import LOSS_TOLERANCE, Target

OVER_HAND_WRITTEN = {"deep": 5.0, "gpt": 1.3}
STEPS, RUNS = 40, 3


def main() -> int:
    print("| Workload | Contender | ms per step | Speed over hand-written | State on one device |")
    print("|---|---|--:|--:|--:|")
    targets = []
    for name, least in OVER_HAND_WRITTEN.items():
        results = timing.take_turns(("mesh-hand-written", "mesh-data", "mesh-fsdp"), f"mesh-{name}", STEPS, RUNS)
        peer = results["mesh-hand-written"]
        for contender, figures in results.items():
            gain = peer.step_ms / figures.step_ms
            print(f"| {name} | {contender[5:]} | {figures.step_ms:.1f} | {gain:.1f}x | {figures.state_share:.2f} |")
        error = max(abs(figures.loss - peer.loss) for figures in results.values())
        targets += [
            Target(f"{name}: largest difference of final losses", error, most=LOSS_TOLERANCE),
            Target(f"{name}: speed, over the hand-written loop's", peer.step_ms / results["mesh-data"].step_ms, least),
            Target(f"{name}: share of the state on one device, fsdp", results["mesh-fsdp"].state_share, most=0.3),
        ]
    print("", *targets, sep="\n")
    return 0 if all(target.is_met for target in targets) else 1


if __name__ == "__main__":
    sys.exit(main())
