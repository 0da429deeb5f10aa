"""What a run leaves behind, in programs and in memory."""

import gc

import pytest
import torch
from harness import Counts, Evaluated, Net, fit
from torch import nn

pytestmark = pytest.mark.xla


@pytest.mark.parametrize("replay", [True, False])
def test_another_matmul_precision_gets_programs_of_its_own(replay):
    class Switching(Net):
        def build(self):
            return nn.Sequential(nn.Linear(16, 23 + replay), nn.Linear(23 + replay, 4))  # No other test has these.

        def on_train_batch_start(self, batch, batch_idx):
            torch.set_float32_matmul_precision("highest" if batch_idx < 5 else "medium")

    counts = Counts()
    try:
        fit(Switching, replay, callbacks=lambda: [counts], limit_train_batches=8)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert [count > 0 for count in counts.per_step("compiles")[4:]] == [False, True, False]


@pytest.mark.parametrize("replay", [True, False])
def test_no_tensor_stays_on_the_device_after_a_run(replay):
    class Dropping(Evaluated):
        def build(self):
            return nn.Sequential(nn.Linear(16, 27), nn.Dropout(), nn.Linear(27, 4))

    fit(Dropping, replay, limit_train_batches=3)
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)]
    assert not [tensor.shape for tensor in tensors if not tensor.is_cpu and not tensor.is_meta and 27 in tensor.shape]
