"""Bound the number of shapes that batches have."""

import copy
from bisect import bisect_left
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor


class PadToBuckets:
    """Wrap a collate function, and pad chosen fields of its batches up to the next of a few lengths.

    Each shape costs a compile on an XLA device. Choose values that the model ignores, so that no result changes:

        PadToBuckets(collate, {"input_ids": pad_id, "attention_mask": 0, "labels": -100})

    Args:
        collate_fn: Makes a batch from a list of samples.
        fields: The value to pad each field with, by key, or by position in a tuple or list. If the batch is one
            tensor, just the value.
        buckets: The lengths to pad to. By default 16, 32, 64 and so on.
        dim: The dimension to pad.
        side: `"left"` pads before the data, as prompts for generation need.
    """

    def __init__(
        self,
        collate_fn: Callable[[list[Any]], Any],
        fields: Mapping[Any, float] | float,
        buckets: Sequence[int] | None = None,
        dim: int = 1,
        side: Literal["right", "left"] = "right",
    ) -> None:
        if not callable(collate_fn):
            raise TypeError(f"collate_fn={collate_fn!r} is not callable. Pass the function that makes a batch.")
        values = list(fields.values()) if isinstance(fields, Mapping) else [fields]
        if not values or not all(isinstance(value, int | float) for value in values):
            raise ValueError(f"fields={fields!r} is not valid. Give each field a number, as in {{'labels': -100}}.")
        if buckets is not None and not (
            isinstance(buckets, Sequence) and buckets and all(type(size) is int and size > 0 for size in buckets)
        ):
            raise ValueError(f"buckets={buckets!r} is not valid. Pass positive integers, such as [32, 64, 128].")
        if side not in ("right", "left"):
            raise ValueError(f"side={side!r} is not valid. Pass 'right' or 'left'.")
        self.collate_fn = collate_fn
        self.fields = fields
        self.buckets = None if buckets is None else sorted(buckets)
        self.dim = dim
        self.side = side

    def __call__(self, samples: list[Any]) -> Any:
        batch = self.collate_fn(samples)
        if not isinstance(self.fields, Mapping):
            return self._pad(batch, self.fields, "the batch")
        padded = {key: self._pad(_field(batch, key), value, f"field {key!r}") for key, value in self.fields.items()}
        if isinstance(batch, tuple):
            items = list(batch)
            for key, tensor in padded.items():
                items[key] = tensor
            return type(batch)(*items) if hasattr(batch, "_fields") else tuple(items)
        result = copy.copy(batch) if isinstance(batch, MutableMapping | list) else dict(batch)
        for key, tensor in padded.items():
            result[key] = tensor
        return result

    def _pad(self, tensor: Any, value: float, name: str) -> Tensor:
        if not isinstance(tensor, Tensor) or not -tensor.dim() <= self.dim < tensor.dim():
            found = f"has shape {list(tensor.shape)}" if isinstance(tensor, Tensor) else f"is a {type(tensor).__name__}"
            raise ValueError(f"Cannot pad dim={self.dim} of {name}, which {found}. Name tensors in `fields`.")
        shape = list(tensor.shape)
        shape[self.dim] = self._bucket(shape[self.dim], name) - shape[self.dim]
        padding = tensor.new_full(shape, value)
        return torch.cat([tensor, padding] if self.side == "right" else [padding, tensor], self.dim)

    def _bucket(self, length: int, name: str) -> int:
        if self.buckets is None:
            return max(16, 1 << (length - 1).bit_length())
        if length > self.buckets[-1]:
            raise ValueError(
                f"Cannot pad {name}: its length {length} is more than the largest of buckets={self.buckets}. "
                "Add a larger bucket, or truncate the samples."
            )
        return self.buckets[bisect_left(self.buckets, length)]


def _field(batch: Any, key: Hashable) -> Any:
    if isinstance(batch, Mapping):
        choices = list(batch)
    else:
        choices = list(range(-len(batch), len(batch))) if isinstance(batch, list | tuple) else []
    if key not in choices:
        known = [choice for choice in choices if not (isinstance(choice, int) and choice < 0)]
        raise ValueError(f"The batch, a {type(batch).__name__}, has no field {key!r}. Choose `fields` from {known}.")
    return batch[key]
