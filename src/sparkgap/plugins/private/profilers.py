"""What Lightning's `PyTorchProfiler` passes on to torch's."""

from typing import Any


def extend(profiler: Any, options: dict[str, Any]) -> None:
    """Add arguments for `torch.profiler.profile`. The user's own stay, but for activities that name no device."""
    given = profiler._profiler_kwargs
    if all(activity.name in ("CPU", "CUDA") for activity in given["activities"]):
        del given["activities"]
    given.update({**options, **given})
