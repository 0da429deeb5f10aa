import os
import pickle
import random
import stat
from collections import UserDict, namedtuple

import pytest
import torch
from harness import Net, assert_same, fit, matches_cpu
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from sparkgap import PadToBuckets

xla = pytest.mark.xla


def collate(rows):
    return {"tokens": pad_sequence(rows, batch_first=True), "labels": pad_sequence(rows, True, -100), "name": "rows"}


class Sequences(Net):
    lengths = range(1, 13)
    collate = staticmethod(collate)

    def build(self):
        return nn.Embedding(5, 5)

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch["tokens"]).flatten(0, 1), batch["labels"].flatten())

    def train_dataloader(self):
        return DataLoader([torch.arange(length) % 5 for length in self.lengths], collate_fn=self.collate)


@xla
@pytest.mark.parametrize("replay", [True, False])
def test_a_shape_that_keeps_changing_is_named_once(monkeypatch, replay):
    monkeypatch.setattr("sparkgap.replay.capture.recorder.MAX_SHAPES", 10)
    run = matches_cpu(Sequences, replay)
    (warning,) = run.warnings
    assert "dimension 1 of batch['tokens'] has had 9 sizes, from 1 to 9" in warning and "PadToBuckets" in warning
    assert run.steps == ((10, 2) if replay else (0, 12))


@xla
def test_a_hundred_lengths_become_a_few_programs_and_change_nothing():
    class Unpadded(Sequences):
        lengths = random.Random(0).sample(range(1, 101), 100)

    class Padded(Unpadded):
        collate = PadToBuckets(collate, {"tokens": 0, "labels": -100})

    run = fit(Padded, "require")
    assert_same(run.observed(), fit(Unpadded, "cpu").observed(), 1e-4)
    assert sum("training_step" in event.cause for event in run.report.compile_events) == 4
    assert (run.steps, run.warnings) == ((100, 0), [])


def test_padding_keeps_the_data_and_reaches_the_next_bucket():
    rng = random.Random(0)
    for _ in range(300):
        shape = [rng.randrange(40) for _ in range(rng.randrange(1, 4))]
        dim, side = rng.randrange(-len(shape), len(shape)), rng.choice(["left", "right"])
        buckets = rng.choice([None, [64, *rng.sample(range(1, 64), 3)]])
        data = torch.ones(shape, dtype=rng.choice([torch.bool, torch.int64, torch.bfloat16]))
        padded = PadToBuckets(lambda rows: rows[0], 0, buckets, dim, side)([data])
        assert padded.shape[dim] == min(size for size in buckets or (16, 32, 64) if size >= shape[dim])
        kept = padded.narrow(dim, 0 if side == "right" else padded.shape[dim] - shape[dim], shape[dim])
        assert torch.equal(kept, data) and padded.dtype == data.dtype and padded.count_nonzero() == data.numel()


Pair = namedtuple("Pair", "tokens label")


@pytest.mark.parametrize("make", [list, tuple, Pair._make, lambda pair: UserDict(enumerate(pair))])
def test_the_batch_keeps_its_type_and_its_other_fields(make):
    batch = make([torch.ones(2, 3), "other"])
    padded = PadToBuckets(lambda rows: batch, {0: -1}, [4])([])
    assert (type(padded), padded[0][0].tolist(), padded[1]) == (type(batch), [1, 1, 1, -1], "other")
    assert batch[0].shape == (2, 3)


def test_it_pickles_for_worker_processes():
    copied = pickle.loads(pickle.dumps(PadToBuckets(collate, {"tokens": 7})))
    assert copied([torch.ones(15)])["tokens"][0, -1] == 7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": {"token": 0}}, r"no field 'token'.*\['tokens', 'labels', 'name'\]"),
        ({"fields": {"name": 0}}, "field 'name', which is a str"),
        ({"fields": {"tokens": None}}, r"fields=\{'tokens': None\}"),
        ({"fields": ["tokens"]}, r"fields=\['tokens'\]"),
        ({"fields": 0}, "the batch, which is a dict"),
        ({"dim": 2}, r"dim=2 of field 'tokens', which has shape \[1, 5\]"),
        ({"buckets": [2, 4]}, r"length 5 is more than the largest of buckets=\[2, 4\]"),
        ({"buckets": []}, r"buckets=\[\]"),
        ({"buckets": 8}, "buckets=8"),
        ({"side": "end"}, "side='end'"),
    ],
)
def test_bad_input_is_quoted(options, message):
    with pytest.raises(ValueError, match=message):
        PadToBuckets(collate, **{"fields": {"tokens": 0}, **options})([torch.ones(5)])


@xla
@pytest.mark.parametrize(
    ("device", "own_path", "is_ours"), [("TPU", None, True), ("TPU", "", False), ("CPU", None, False)]
)
@pytest.mark.engine("torch_xla")
def test_the_persistent_cache_is_private_and_only_where_it_loads(monkeypatch, tmp_path, device, own_path, is_ours):
    import torch_xla

    from sparkgap.engines.torch_xla import cache

    environment = {"PJRT_DEVICE": device, "XDG_CACHE_HOME": str(tmp_path)}
    monkeypatch.setattr(os, "environ", environment | ({} if own_path is None else {"XLA_PERSISTENT_CACHE_PATH": ""}))
    monkeypatch.setattr(torch_xla._XLAC, "_xla_computation_cache_is_initialized", lambda: False)
    cache.use_persistent_cache()
    folder = tmp_path / "sparkgap"
    assert os.environ.get("XLA_PERSISTENT_CACHE_PATH") == (str(folder / "torch_xla-2.9.0") if is_ours else own_path)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700 if is_ours else not folder.exists()
