"""The Trainer's loaders, and the hooks around the move of a batch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from sparkgap.core import torch_private

from ..namespace import LightningModule, Trainer, pytorch

_IndexRecorder = import_module(f"{pytorch.__name__}.overrides.distributed")._IndexBatchSamplerWrapper


class _WholeIndexRecorder(_IndexRecorder):  # type: ignore[misc,valid-type]
    """For a host that reads a part of each batch, and predicts all of it."""

    def __iter__(self) -> Any:
        self.seen_batch_indices: list[Any] = []
        return self._batch_sampler.own_parts(self.seen_batch_indices.append)


def noting_indices(loader: Any, change: Callable[[Any], Any]) -> Any:
    """Pass a loader through `change`. One for predict still records the indices of the batches that it then gives."""
    if not isinstance(getattr(loader, "batch_sampler", None), _IndexRecorder):
        return change(loader)
    changed = change(torch_private.with_batch_sampler(loader, loader.batch_sampler._batch_sampler, 1))
    inner = getattr(changed, "__wrapped__", changed)
    if hasattr(inner.batch_sampler, "own_parts"):
        vars(inner)["batch_sampler"] = _WholeIndexRecorder(inner.batch_sampler)
    elif inner is changed:  # Otherwise this host does not know the others' indices, and Lightning says so.
        vars(inner)["batch_sampler"] = _IndexRecorder(inner.batch_sampler)
    return changed


@contextmanager
def measuring_on_host(strategy: Any) -> Iterator[None]:
    """For a strategy with no other ranks to ask. Lightning would compile two programs to compare a length with 0."""
    alone = SimpleNamespace(root_device=torch.device("cpu"), reduce=lambda length, **_: length)

    def has_length(stock: Callable[..., bool], loader: Any, asked: Any, *options: Any) -> bool:
        return stock(loader, alone if asked is strategy else asked, *options)

    with ExitStack() as stack:
        for name in ("fit_loop", "evaluation_loop", "prediction_loop"):
            loop = import_module(f"{pytorch.__name__}.loops.{name}")
            stack.enter_context(
                mock.patch.object(loop, "has_len_all_ranks", partial(has_length, loop.has_len_all_ranks))
            )
        yield


def splits_loaders(trainer: Trainer) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler


def training_loaders(trainer: Trainer) -> list[Any]:
    loaders = trainer.fit_loop._combined_loader
    return loaders.flattened if loaders is not None else []


def transfer_hook_owner(trainer: Trainer) -> Any:
    """The module or data module whose `transfer_batch_to_device` applies."""
    selector = trainer._data_connector._datahook_selector
    return selector.get_instance("transfer_batch_to_device") if selector else trainer.lightning_module


def after_batch_transfer(module: LightningModule, batch: Any, dataloader_idx: int) -> Any:
    return module._call_batch_hook("on_after_batch_transfer", batch, dataloader_idx)
