from pathlib import Path

import pytest
import torch
from harness import assert_same

EXAMPLE = Path(__file__).parents[2] / "examples" / "padded_graphs.py"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    return __import__(EXAMPLE.stem)


@pytest.mark.xla
def test_padded_batches_on_the_device_give_the_weights_of_plain_ones_on_the_cpu(example):
    import sparkgap

    def noting(collate):
        def noted(graphs):
            batch = collate(graphs)
            shapes.setdefault(collate, set()).add(tuple(tensor.shape for tensor in batch.values()))
            return batch

        return noted

    shapes = {}
    plain = example.train(noting(example.collate), accelerator="cpu")
    padded = example.train(noting(example.collate_padded), strategy=sparkgap.SingleDeviceXLAStrategy())
    assert_same(padded.lightning_module.state_dict(), plain.lightning_module.state_dict(), 2e-5)
    assert len(shapes[example.collate]) > 20 and 1 < len(shapes[example.collate_padded]) <= len(example.BUCKETS)
    assert padded.strategy.report().replayed_steps == 30, padded.strategy.report()


def test_a_batch_beyond_the_buckets_is_refused(example):
    torch.manual_seed(0)
    with pytest.raises(ValueError, match="Add a larger bucket"):
        example.collate_padded([example.random_graph() for _ in range(50)])
