"""Activation checkpointing within a program."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint

_is_suspended = False


@contextmanager
def suspended() -> Iterator[None]:
    """For a pass that is itself a repeat. Under torch_xla, a second derivative through a region ends the process."""
    global _is_suspended
    before, _is_suspended = _is_suspended, True
    try:
        yield
    finally:
        _is_suspended = before


def recomputed(
    fence: Callable[[list[Tensor]], None], region: Callable[..., Sequence[Any]], /, *args: Any, **options: Any
) -> Sequence[Any]:
    """Call `region` as `checkpoint` does with these options. `fence` passes tensors through XLA's barrier, in place."""
    grads: list[Tensor] = []

    # `checkpoint` insists that its arguments stay unchanged, which buffers need not.
    positions = [position for position, arg in enumerate(args) if isinstance(arg, Tensor) and arg.requires_grad]
    if not positions or _is_suspended:
        return region(*args)

    def fenced_region(*inputs: Tensor) -> Sequence[Any]:
        values = dict(enumerate(args)) | dict(zip(positions, inputs, strict=True))
        if grads:  # The compiler would otherwise merge the second pass with the first, or run it before it is needed.
            activations = [position for position in positions if _is_activation(args[position])]
            fenced = [tensor.detach().clone() for tensor in (*(values[position] for position in activations), *grads)]
            fence(fenced)
            values.update(
                {position: copy.requires_grad_() for position, copy in zip(activations, fenced, strict=False)}
            )
        return region(*values.values())

    if options.get("use_reentrant") is not False:  # That kind needs `backward()`. It differs by never stopping early.
        options.update(use_reentrant=False, early_stop=False)
    try:
        outputs = checkpoint(fenced_region, *(args[position] for position in positions), **options)
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # Under torch 2.9, its hooks stay in force while its frame lives.
        raise
    for output in outputs:
        if _is_activation(output):
            output.register_hook(grads.append)
    return outputs


def _is_activation(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_leaf
