import random
from collections import namedtuple

import pytest
import torch
from harness import assert_same
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader

from sparkgap.cluster.batching import concatenate, enlarged

Pair = namedtuple("Pair", "x name")


class OwnSampler(BatchSampler):
    pass


@pytest.mark.parametrize("seed", range(20))
def test_an_enlarged_loader_equals_one_with_the_larger_batch_size(seed):
    draw = random.Random(seed)
    rows, size, factor = draw.randint(1, 40), draw.randint(1, 5), draw.randint(1, 4)
    data = [{"pair": Pair(torch.tensor([row, -row]), f"row {row}"), "y": row} for row in range(rows)]
    small = DataLoader(data, size)
    for loader in (small, DataLoader(data, batch_sampler=OwnSampler(range(rows), size, False)), list(small)):
        actual, expected = enlarged(loader, factor), DataLoader(data, size * factor)
        assert len(actual) == len(expected)
        assert_same(list(actual), list(expected))
    assert len(small) == -(-rows // size)


def test_the_collate_function_pads_the_global_batch_as_one():
    loader = DataLoader(
        [torch.ones(length) for length in range(1, 5)], 2, collate_fn=lambda rows: pad_sequence(rows, True)
    )
    assert [batch.shape for batch in enlarged(loader, 2)] == [(4, 4)]


@pytest.mark.parametrize(
    ("one", "other", "message"),
    [
        ({"x": torch.ones(2, 3)}, {"x": torch.ones(2, 4)}, r"batch\['x'\] has the shapes \[\(2, 3\), \(2, 4\)\]"),
        ([torch.ones(2), torch.ones(3)], [torch.ones(2), torch.ones(3)], r"first dimensions \[2, 3\]"),
        ([torch.ones(2), 1], [torch.ones(2), 2], r"batch\[1\] is a int that differs"),
    ],
)
def test_what_cannot_be_joined_is_named(one, other, message):
    with pytest.raises(ValueError, match=f"{message}.*split_batches=True"):
        concatenate([one, other])
