"""What sparkgap's checkpoints rely on in Lightning and torch."""

import inspect
import os
from importlib import import_module

import pytest
import torch
from torch.distributed import checkpoint as dcp


@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
def test_load_from_checkpoint_reads_through_one_function(name, monkeypatch):
    package, calls = import_module(name), []
    saving = package.core.saving
    assert list(inspect.signature(saving.pl_load).parameters) == ["path_or_url", "map_location", "weights_only"]
    checkpoint = {"pytorch-lightning_version": package.__version__}
    monkeypatch.setattr(saving, "pl_load", lambda path, **options: calls.append((path, options)) or checkpoint)
    package.LightningDataModule.load_from_checkpoint("a", map_location="cpu", weights_only=True)
    assert calls == [("a", {"map_location": "cpu", "weights_only": True})]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_names_of_shards():
    dcp.save({"value": torch.ones(2)}, checkpoint_id="shards")
    assert sorted(os.listdir("shards")) == [".metadata", "__0_0.distcp"]
