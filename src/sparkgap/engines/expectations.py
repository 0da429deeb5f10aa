"""What the CPU would make of a call, learnt without the values of its tensors."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparkgap.core import trees
from sparkgap.core.torch_operators import Operator

Layout = tuple[torch.Size, torch.dtype]


class Objection(Exception):
    """The CPU raises for tensors of these shapes and dtypes."""


def signature(values: Any) -> tuple[Any, ...]:
    """What an expectation depends on. Of a float that is only its range, so that a schedule brings no new ones."""
    return tuple(
        [
            (value.shape, value.dtype)
            if isinstance(value, Tensor)
            else signature(value)
            if type(value) is list
            else (value < 0, value > 0, value > 1)
            if type(value) is float
            else (type(value), None if isinstance(value, torch.Generator) else value)
            for value in values
        ]
    )


def layouts(result: Any) -> list[Layout | None]:
    parts = result if isinstance(result, tuple | list) else (result,)
    return [(part.shape, part.dtype) if isinstance(part, Tensor) else None for part in parts]


def expected(
    operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], describe: Callable[[Any], list[Any]] = layouts
) -> list[Any] | None:
    """The shapes and dtypes of the results, or None if they depend on values. Raises Objection.

    `describe` may add to each shape and dtype.

    torch's meta kernel gives them at no cost, but lets most wrong dtypes pass. So unless all tensors have the same
    floating dtype, the CPU's kernel is tried on tensors of one element. It runs at full size only to settle a doubt.
    """

    def attempt(make: Callable[[Tensor], Tensor], device: str) -> list[Any] | None:
        def replaced(value: Any) -> Any:
            if isinstance(value, torch.Generator | torch.device):
                return None if isinstance(value, torch.Generator) else torch.device(device)
            return (
                list(map(replaced, value))
                if isinstance(value, list)
                else make(value)
                if torch.is_tensor(value)
                else value
            )

        try:
            return describe(operator(*map(replaced, args), **{name: replaced(each) for name, each in kwargs.items()}))
        except Exception:
            return None

    leaves = trees.leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if torch.is_tensor(leaf)]
    dtypes = {each.dtype for each in tensors} | {leaf for leaf in leaves if isinstance(leaf, torch.dtype)}
    is_tiny = bool(tensors) and (not tensors[0].numel() or all(each.dim() == 0 for each in tensors))
    is_usual = len(dtypes) == 1 and all(dtype.is_floating_point for dtype in dtypes)
    draws = torch.Tag.nondeterministic_seeded in operator.tags
    with warnings.catch_warnings(), torch.random.fork_rng([], draws, device_type="cpu"), torch.no_grad():
        warnings.simplefilter("ignore")
        found = None if is_tiny else attempt(_without_data, "meta")
        if found is not None and is_usual:
            # The meta kernels of normalisations keep their statistics in float32, as a GPU does.
            return [
                each and (each[0], tensors[0].dtype if tensors and each[1] == torch.float32 else each[1], *each[2:])
                for each in found
            ]
        small = found and attempt(lambda x: _filled(x, [min(size, 1) for size in x.shape], 0), "cpu")
        if found and small and [each and each[1] for each in small] == [each and each[1] for each in found]:
            return found
        # Zeros suit indices, and ones suit divisors.
        for whole in (0, 1):
            if found := attempt(lambda x, whole=whole: _filled(x, x.shape, whole), "cpu"):  # type: ignore[misc]
                return None if torch.Tag.dynamic_output_shape in operator.tags else found
    raise Objection


def _without_data(like: Tensor) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")


def _filled(like: Tensor, shape: Any, whole: int) -> Tensor:
    return torch.full(shape, 0.5 if like.is_floating_point() else whole, dtype=like.dtype, device="cpu")
