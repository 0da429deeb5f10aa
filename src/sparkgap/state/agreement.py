"""Make all processes of a job succeed or fail together, so that none waits for one that has stopped."""

import hashlib
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparkgap.state import placement

_T = TypeVar("_T")
Gather = Callable[[Any], list[Any]]
"""Returns the value of each process. All must call it."""
_SAMPLES_PER_TENSOR = 64


def together(
    gather: Gather, action: Callable[[], _T], tell: Callable[[_T], Any] = lambda _: None
) -> tuple[_T, list[Any]]:
    """Return the action's result, and what each process tells of its own. An error in one is raised in all."""
    try:
        result = action()
        told = tell(result)
    except Exception as error:
        gather((_portable(error), None))
        raise
    outcomes = gather((None, told))
    for rank, (failure, _) in enumerate(outcomes):
        if failure is not None:
            raise failure from RuntimeError(f"This happened on rank {rank}, and stops all ranks.")
    return result, [told for _, told in outcomes]


def resume_alike(gather: Gather, path: object, read: Callable[[], _T]) -> _T:
    """Return what `read` does, if that is the same checkpoint in all processes, or None in all."""
    if len(gather(None)) == 1:
        return read()
    checkpoint, views = together(gather, read, lambda found: (_digest(found), _describe(path, found)))
    others = [rank for rank, (digest, _) in enumerate(views) if digest != views[0][0]]
    if others:
        raise RuntimeError(
            f"The ranks would not resume from the same checkpoint: rank 0 has {views[0][1]}, and rank {others[0]} has "
            f"{views[others[0]][1]}. Keep checkpoints in a place that all hosts share, or copy rank 0's to each host."
        )
    return checkpoint


def _describe(path: object, checkpoint: Any) -> str:
    if checkpoint is None:
        return "none"
    step = checkpoint.get("global_step") if isinstance(checkpoint, dict) else None
    return repr(str(path)) + ("" if step is None else f" at step {step}")


def _digest(checkpoint: Any) -> bytes | None:
    """Counters and a sample of each tensor tell steps and runs apart, at a cost that does not grow with the model."""
    if checkpoint is None:
        return None
    values = checkpoint.values() if isinstance(checkpoint, dict) else ()
    digest = hashlib.blake2b(repr([value for value in values if isinstance(value, int)]).encode())

    def add(tensor: Tensor) -> Tensor:
        if type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_quantized:
            digest.update(repr(tensor.flatten()[:: tensor.numel() // _SAMPLES_PER_TENSOR + 1].tolist()).encode())
        return tensor

    placement.map_tensors(checkpoint, add)
    return digest.digest()


def _portable(error: Exception) -> Exception:
    try:
        copied: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return copied
