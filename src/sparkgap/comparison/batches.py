"""The same batches for every run, whatever a loader's workers and generators do."""

import copy
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import CombinedLoader

from sparkgap.dry_run.call import is_a

_LENGTH = 1000
"""Of the pretended epoch where the data has none, from which some schedules take theirs."""


class Batches:
    """Takes the first batches of the first loader that it is given. It has that loader's attributes and length."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._taken: list[Any] = []
        self._loader: Any = None
        self._length = _LENGTH

    def for_fit(self, data: Any) -> dict[str, Any]:
        """The arguments of `Trainer.fit` for a batch, a loader or a data module."""
        if is_a(data, "LightningDataModule"):
            stock = data.train_dataloader
            data.train_dataloader = lambda: self._of(stock())
            return {"datamodule": data}
        if is_a(data, "DataLoader"):
            return {"train_dataloaders": self._of(data)}
        self._taken = self._taken or [data]
        return {"train_dataloaders": self}

    def _of(self, loader: Any) -> "Batches":
        self._loader = loader
        if not self._taken:
            combined = loader if is_a(loader, "CombinedLoader") else CombinedLoader(loader, "max_size_cycle")
            self._taken = [batch for batch, _, _ in islice(combined, self._count)]
            if not self._taken:
                raise ValueError("The training loader gives no batch. Pass one that has data, or a batch.")
            self._length = max(self._count, sized_len(combined) or _LENGTH)
        return self

    def __iter__(self) -> Iterator[Any]:
        return map(copy.deepcopy, islice(cycle(self._taken), len(self)))  # A step may change its batch.

    def __len__(self) -> int:
        return self._length

    def __getattr__(self, name: str) -> Any:
        if name not in ("dataset", "batch_size"):  # Lightning would act on a sampler or a state.
            raise AttributeError(name)
        return getattr(self._loader, name)
