"""The peak memory of a causal step on 16,384 tokens and on 1,024. Exits with 1 if they are over 1 GiB apart."""

import resource
import subprocess
import sys

SHORT, LONG = 1024, 16384
ALLOWED_MB = 1024


def peak_mb(length: int) -> float:
    import contenders
    import torch
    from workloads import GPT, Workload

    workload = Workload("gpt", 2)
    workload.model, workload.batches = GPT(256, 128, 2, length), [tuple(torch.randint(256, (2, 1, length)))] * 2
    contenders.with_sparkgap(workload, torch.Tensor.item)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> int:
    short, long = (float(subprocess.check_output([sys.executable, __file__, str(each)])) for each in (SHORT, LONG))
    print(f"{short:.0f} MB on {SHORT} tokens, {long:.0f} MB on {LONG}")
    return 0 if long - short <= ALLOWED_MB else 1


if __name__ == "__main__":
    sys.exit(print(peak_mb(int(sys.argv[1]))) if sys.argv[1:] else main())
