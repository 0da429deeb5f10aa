"""An index that is a 0-d tensor stays on the device, so that one program serves each of its values."""

import pytest
import torch
from harness import Counts, InPieces, Net, fit, matches_cpu

pytestmark = pytest.mark.xla


class Picking(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.zeros(4, 12))
        self.register_buffer("pointer", torch.tensor(0))

    def loss(self, batch):
        scores, label = self.net(batch[0]), batch[1][0]
        self.queue[:, self.pointer] = scores[-1 - label].detach()
        self.queue[label, 0] = 2
        self.pointer += 1
        scores = scores.clone()
        scores[label] = scores[..., None, label.int()].mean()
        return super().loss(batch) + scores[scores[:, 0].argmax()].square().sum()


@pytest.mark.parametrize(("callbacks", "steps"), [([], (12, 0)), ([InPieces()], (0, 12))], ids=["whole", "pieces"])
def test_reads_and_writes(callbacks, steps):
    counts = Counts()
    run = matches_cpu(Picking, callbacks=lambda: [counts, *callbacks])
    assert (run.steps, run.report.host_reads) == (steps, {})
    assert counts.per_step("compiles")[-8:] == [0] * 8


def test_a_row_that_is_written_to_stays_a_view():
    class Writing(Picking):
        def loss(self, batch):
            row = self.queue[batch[1][0]]
            row += 1
            return Net.loss(self, batch)

    assert matches_cpu(Writing).steps == (0, 12)


def test_an_index_out_of_range_raises():
    with pytest.raises(IndexError, match="12"):
        fit(Picking, max_epochs=2)
