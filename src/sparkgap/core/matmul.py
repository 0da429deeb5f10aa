"""How exactly float32 matrices are to be multiplied."""

from typing import Any

import torch


def precision() -> str:
    """In the words of `torch.set_float32_matmul_precision`. Its getter raises once a setting by backend disagrees."""
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:
        backends: Any = torch.backends
        asked = {backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision}
        return "medium" if "bf16" in asked else "high" if "tf32" in asked else "highest"
