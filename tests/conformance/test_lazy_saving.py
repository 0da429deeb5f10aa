import pickle

import pytest
import torch
from harness import in_new_process


@pytest.mark.stand_in("hpu")
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_a_checkpoint_of_gaudis_lazy_mode_loads_with_stock_torch(backend):
    in_new_process(
        """
        import lightning as L, sparkgap.fabric, torch
        from harness import fit
        from models import Transformer

        run = fit(Transformer, strategy=sparkgap.SingleHPUStrategy(), devices=1, limit_train_batches=1)
        run.trainer.save_checkpoint("trainer.ckpt")
        fabric = L.Fabric(strategy=sparkgap.fabric.SingleHPUStrategy(), devices=1)
        fabric.save("fabric.ckpt", {"state_dict": fabric.setup(Transformer())})
        torch.save(run.module.state_dict(), "vendor.pt")
        """,
        PT_HPU_LAZY_MODE="1",
    )
    for name in ("trainer.ckpt", "fabric.ckpt"):
        weights = torch.load(name, weights_only=True)["state_dict"]
        assert weights["net.0.weight"].data_ptr() == weights["net.2.weight"].data_ptr()
    with pytest.raises(pickle.UnpicklingError):
        torch.load("vendor.pt", weights_only=True)
