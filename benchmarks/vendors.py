"""Replay through a vendor's compiler, with inductor on the CPU in its place. Exits with 1 on a missed target.

Compiling takes far longer than the steps do. So each contender fits once, and they take turns within their fits.
"""

import multiprocessing
import statistics
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

import timing
from timing import Target

WORKLOAD, TURNS, STEPS = "deep", 30, 30
PEER, VENDORS = "inductor", ("hpu", "torch_tpu")


def serve(name: str, parent: Connection) -> None:
    """Report the time per step and the loss after each turn, and wait for the next."""
    import contenders
    import vendor_contenders
    import workloads

    times = []

    def tick(loss: Any) -> None:
        value = loss.item()
        times.append(time.perf_counter())
        if len(times) == STEPS:
            parent.send((1000 * timing.median_step(times), value))
            times.clear()
            parent.recv()

    parent.recv()
    (contenders.CONTENDERS | vendor_contenders.CONTENDERS)[name](workloads.make(WORKLOAD, TURNS * STEPS), tick)


def main() -> int:
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name in ("cpu", PEER, *VENDORS):
        pipes[name], theirs = context.Pipe()
        context.Process(target=serve, args=(name, theirs)).start()
        theirs.close()

    def turn(name: str) -> tuple[float, float]:
        pipes[name].send(None)
        return pipes[name].recv()

    try:
        rounds = [{name: turn(name) for name in pipes} for _ in range(TURNS)]
    except BaseException:
        for child in multiprocessing.active_children():
            child.kill()
        raise
    for pipe in pipes.values():
        pipe.send(None)
    print("| Contender | ms per step |\n|---|--:|")
    for name in pipes:
        print(f"| {name} | {statistics.median(each[name][0] for each in rounds):.2f} |")
    targets = []
    for vendor in VENDORS:
        gain = statistics.median(each[PEER][0] / each[vendor][0] for each in rounds)
        gap = max(abs(each[PEER][1] - each[vendor][1]) for each in rounds)
        targets.append(Target(f"{vendor}: speed, over that with torch.compile(model)", gain, least=1.3))
        targets.append(Target(f"{vendor}: largest difference of losses", gap, most=1e-3))
    print("", *targets, sep="\n")
    return 0 if all(target.is_met for target in targets) else 1


if __name__ == "__main__":
    sys.exit(main())
