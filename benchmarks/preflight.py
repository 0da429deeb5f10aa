"""Time and memory of preflight for a transformer of 7 billion weights. Exits with 1 above 8 GB."""

import os
import sys
import threading
import time
from contextlib import suppress

os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="none")

import psutil
import torch
import workloads

import sparkgap

LIMIT = 8e9


def build() -> tuple[workloads.Workload, tuple[torch.Tensor, torch.Tensor]]:
    module = workloads.Workload("mlp", 1000)
    with torch.device("meta"):
        module.model = workloads.GPT(32000, 4096, 34, 512)
    for block in module.model.blocks:
        block.heads = 32
    return module, (torch.zeros(1, 512, dtype=torch.long), torch.zeros(1, 512, dtype=torch.long))


def main() -> int:
    (module, batch), totals, own = build(), [0], psutil.Process()

    def watch() -> None:
        while True:
            with suppress(psutil.Error):
                totals.append(sum(process.memory_info().rss for process in (own, *own.children(recursive=True))))
            time.sleep(0.1)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    print(sparkgap.preflight(module, batch, "v5e-64", "bf16-mixed", "fsdp"))
    weights = sum(parameter.numel() for parameter in module.parameters())
    print(
        f"\n{weights / 1e9:.1f} billion weights: {time.perf_counter() - start:.0f} s, {max(totals) / 1e9:.1f} GB in all"
    )
    return 0 if max(totals) < LIMIT else 1


if __name__ == "__main__":
    sys.exit(main())
