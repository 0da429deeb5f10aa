"""XLAStrategy against hand-written sharded JAX, on 4 devices of XLA's CPU backend. Exits with 1 on a missed target."""

import os
import sys
from itertools import product

os.environ["CPU_NUM_DEVICES"] = "4"

import timing
from speed import LOSS_TOLERANCE
from timing import Entry, Target

STEPS, RUNS = 40, 3


def main() -> int:
    print("| Workload | Sharding | ms per step | Hand-written JAX, ms | State on one device |")
    print("|---|---|--:|--:|--:|")
    targets = []
    for name, sharding in product(("deep", "gpt"), ("data", "fsdp")):
        entries = {each: Entry(f"{each}-{sharding}", f"mesh-{name}") for each in ("mesh", "mesh-jax")}
        ours, peer = timing.take_turns(entries, STEPS, RUNS).values()
        gap = abs(ours.losses[-1] - peer.losses[-1])
        print(f"| {name} | {sharding} | {ours.step_ms:.1f} | {peer.step_ms:.1f} | {ours.state_share:.2f} |", flush=True)
        targets += [
            Target(f"{name}, {sharding}: difference of final losses", gap, most=LOSS_TOLERANCE),
            Target(f"{name}, {sharding}: step time, over the hand-written loop's", ours.over(peer), most=1.3),
        ]
        if sharding == "fsdp":
            targets.append(Target(f"{name}, fsdp: share of the state on one device", ours.state_share, most=0.3))
    print("", *targets, sep="\n")
    return 0 if all(target.is_met for target in targets) else 1


if __name__ == "__main__":
    sys.exit(main())
