"""A launch that really fails. It runs in a child, as a read of what it leaves behind could end the process."""

import pytest
from harness import in_new_process

pytestmark = pytest.mark.xla

CODE = """
import lightning as L, pytest, torch, sparkgap.fabric
from pathlib import Path
from harness import Net, loader, matches_cpu, trainer
from lightning.pytorch.callbacks import ModelCheckpoint

def fails():
    return pytest.raises(RuntimeError, match="(?s)program failed on the device: .*Out of memory.*smaller batch")

class Greedy(Net):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if self.is_greedy:
            self.huge = loss.detach().expand(2**23, 2**23) + 1  # More than an address space.
        if self.logs:
            self.log("loss", loss, prog_bar=True)
        return loss

    def on_train_batch_start(self, batch, batch_idx):
        self.is_greedy = batch_idx == self.fails_at

for replay, logs, fails_at in [(True, True, 1), (True, False, 1), (False, True, 1), (False, False, 3)]:
    module, saving = Greedy(), ModelCheckpoint("saved", save_on_exception=replay and logs)
    module.logs, module.fails_at = logs, fails_at
    with fails():
        trainer(replay, callbacks=[saving], enable_checkpointing=True).fit(module, loader(4))
    assert not list(Path().rglob("*.ckpt"))
    for read in (torch.Tensor.cpu, repr, lambda weight: (weight + 1).sum().item(), lambda w: w.clone().tolist()):
        with fails():
            read(module.net[0].weight)

with pytest.warns(UserWarning, match="cannot be moved back"), fails():
    trainer().fit(module := type("Late", (Greedy,), {"logs": False, "fails_at": 3})(), loader(4))

fabric = L.Fabric(strategy=sparkgap.fabric.SingleDeviceXLAStrategy())
layer = torch.nn.Linear(2, 2)
model, optimizer = fabric.setup(layer, torch.optim.SGD(layer.parameters()))
with fails():
    fabric.backward(loss := model(fabric.to_device(torch.ones(2))).sum())
    huge = loss.detach().expand(2**23, 2**23) + 1
    optimizer.step()
    fabric.save("model.ckpt", {"model": model})
fabric.strategy.teardown()

matches_cpu(Net, limit_train_batches=2)
"""


def test_the_user_sees_the_cause_and_can_start_again():
    in_new_process(CODE)
