from habana_frameworks.torch import activity_profiler, core, hpu, saving
from habana_frameworks.torch.distributed import hccl

__all__ = ["activity_profiler", "core", "hccl", "hpu", "saving"]
