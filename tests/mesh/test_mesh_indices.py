"""A label out of range is found in any device's rows."""

import pytest
import torch
from harness import Net, loader, trainer

import sparkgap

pytestmark = pytest.mark.xla


@pytest.mark.parametrize("replay", [True, False])
def test_no_sharded_checkpoint_follows_a_bad_label(replay, tmp_path):
    data = loader(8).dataset
    data.tensors[1][-1] = 4
    strategy = sparkgap.XLAStrategy("fsdp", replay=replay, state_dict_type="sharded")
    with pytest.raises(IndexError, match="Label 4 is out of range in cross_entropy"):
        trainer(strategy=strategy, enable_checkpointing=True).fit(Net(), torch.utils.data.DataLoader(data, 8))
    assert not list(tmp_path.rglob("*.ckpt"))
