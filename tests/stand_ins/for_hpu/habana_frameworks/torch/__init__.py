from habana_frameworks.torch import core, hpu, saving
from habana_frameworks.torch.distributed import hccl

__all__ = ["core", "hccl", "hpu", "saving"]
