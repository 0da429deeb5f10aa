"""Three indices into rows that four devices share."""

import pytest
import torch
from meshes import matches_one_cpu
from models import Gentle
from torch.nn import functional as F

pytestmark = pytest.mark.xla

USES = {
    "index_select": lambda x, rows, grid: x.index_select(0, rows),
    "indexing": lambda x, rows, grid: x[rows],
    "embedding": lambda x, rows, grid: F.embedding(rows, x),
    "gather": lambda x, rows, grid: x.gather(0, grid),
    "index_copy": lambda x, rows, grid: x.index_copy(0, rows, x[:3]),
    "index_fill": lambda x, rows, grid: x.index_fill(0, rows, 2.0),
    "index_copy of columns": lambda x, rows, grid: x.T.index_copy(-1, rows, x[:3].T),
    "index_put": lambda x, rows, grid: x.index_put((rows,), x[:3]),
    "scatter": lambda x, rows, grid: x.scatter(0, grid, x[:3]),
    "scatter of a number": lambda x, rows, grid: x.scatter(0, grid, 2.0),
    "scatter_reduce": lambda x, rows, grid: x.scatter_reduce(0, grid, x[:3], "sum"),
}


@pytest.mark.parametrize("name", USES)
def test_the_result_is_one_cpus(name):
    class Scattering(Gentle):
        def loss(self, batch):
            x, rows = self.net(batch[0]), batch[1][:3] + torch.arange(0, 12, 4, device=self.device)
            return USES[name](x, rows, rows[:, None].expand(3, 4)).square().mean()

    run = matches_one_cpu(Scattering, {"replay": "require"}, rows=16, limit_val_batches=0)
    assert run.report.cpu_operators == {}
