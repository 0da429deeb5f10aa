"""One of two hosts, of which the first has the second device: `host.py INDEX`."""

import os
import signal
import sys

import lightning as L
import models
import pod
import pytest
import torch
from harness import assert_same, loader, trainer
from lightning.pytorch.callbacks import BasePredictionWriter, LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset

import sparkgap

INDEX, DATA, read = int(sys.argv[1]), loader(0, 1, 35).dataset, []
given = pod.join(INDEX, [[1], [0]])


class Noting(Dataset):
    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        read.append(index)
        return DATA[index]


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = list(rows)

    def __iter__(self):
        return (DATA[row] for row in self.rows)


def fit(data, seed=0, **options):
    L.seed_everything(seed)
    module, fitter = models.MLP(), trainer(limit_val_batches=0, **options)
    fitter.fit(module, data)
    return module, fitter


def on_hosts(**options):
    return {"strategy": sparkgap.XLAStrategy("fsdp", **options), "seed": INDEX}


# Each host has another seed. Both follow the first, and read half of its batches, the last of which is odd.
module, fitter = fit(DataLoader(Noting(), 4, shuffle=True), **on_hosts())
assert (fitter.global_rank, fitter.world_size, fitter.num_training_batches) == (INDEX, 2, 5)
assert (
    sorted(row for rows in fitter.strategy._topology.gather(read) for row in rows) == list(range(35))
    and len(read) == 18 - INDEX
)
assert [len(shard) for (shard,) in given if shard.dim() == 2] == [4] * 4
assert_same(module.state_dict(), fit(DataLoader(DATA, 8, shuffle=True), accelerator="cpu")[0].state_dict(), 5e-5)


class Writer(BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, batch_indices, *_):
        written.extend(batch_indices)


written = []
predictions = trainer(strategy=sparkgap.XLAStrategy(), callbacks=[Writer()]).predict(module, DataLoader(Noting(), 17))
assert written == list(range(35))
assert_same(torch.cat(predictions), module.net(DATA[:][0]), 1e-5)

# A stream that its author has split, unevenly, and one that is the same on both hosts.
expected = fit(DataLoader(Stream(range(35)), 8), accelerator="cpu")[0].state_dict()
for rows in ([row for row in range(35) if row // 4 % 2 == INDEX], range(35)):
    assert_same(fit(DataLoader(Stream(rows), 4), **on_hosts())[0].state_dict(), expected, 5e-5)

# One host alone wants to stop, and then one alone gets SIGTERM.
stop = LambdaCallback(on_train_batch_end=lambda t, *_: setattr(t, "should_stop", (INDEX, t.global_step) == (1, 2)))
saver = ModelCheckpoint(f"host-{INDEX}", "best", monitor="loss")
module, fitter = fit(DataLoader(DATA, 4), callbacks=[stop, saver], enable_checkpointing=True, **on_hosts())
assert fitter.global_step == 2 and os.listdir("host-0") == ["best.ckpt"] and not os.path.exists("host-1")
term = LambdaCallback(
    on_train_batch_start=lambda t, *_: INDEX and t.global_step and os.kill(os.getpid(), signal.SIGTERM)
)
with pytest.raises(SystemExit):
    options = on_hosts(state_dict_type="sharded")
    fit(DataLoader(DATA, 4), callbacks=[term], enable_checkpointing=True, logger=False, **options)
saved = sparkgap.XLACheckpointIO().load_checkpoint("checkpoints/last-sigterm.ckpt", weights_only=True)
assert_same(saved["state_dict"], module.state_dict(), 1e-6)
assert not torch.distributed.is_initialized()
