"""One of two hosts whose devices are numbered like the first two of a v5e-16: `interleaved_host.py INDEX`."""

import sys

import lightning as L
import pod
from harness import Net, assert_same, loader, trainer
from torch.utils.data import DataLoader

import sparkgap

given = pod.join(int(sys.argv[1]), [[0, 1, 4, 5], [2, 3, 6, 7]])
RULES = {"net.0.weight": ("model", None), "net.2.weight": (None, "model")}


class Predicting(Net):
    def predict_step(self, batch):
        return self.net(batch[0])


def fit_and_predict(size, **options):
    L.seed_everything(0)
    module, fitter = Predicting(), trainer(**options)
    data = loader(3, 16).dataset
    fitter.fit(module, DataLoader(data, size))
    return module.state_dict(), fitter.predict(module, DataLoader(data, size))


expected = fit_and_predict(16, accelerator="cpu")
for options in ({"mesh": {"data": 2, "model": 4}, "rules": RULES}, {"sharding": "fsdp"}):
    given.clear()
    assert_same(fit_and_predict(2, strategy=sparkgap.XLAStrategy(**options)), expected, 5e-5)
    assert len(given) == 12  # Every batch was made of the hosts' own rows.
