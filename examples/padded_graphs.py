"""Classify graphs of many sizes with torch_geometric, in batches of a few shapes.

    python examples/padded_graphs.py

Each shape costs a compile, and nearly every batch of graphs has another. So each batch gets one more graph, which holds
as many nodes and edges as the next bucket has room for. No edge joins it to a real graph and the loss ignores it, so
the weights are those that training without it gives.
"""

from collections.abc import Callable

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GCNConv, global_mean_pool
from torch_geometric.transforms import AddSelfLoops

import sparkgap

BATCH_SIZE = 8
BUCKETS = [(96, 384), (128, 512), (192, 768)]
"""Nodes and edges."""
IGNORED = -100

Graphs = dict[str, Tensor]


def collate(graphs: list[Data]) -> Graphs:
    batch = Batch.from_data_list(graphs)
    return {"x": batch.x, "edges": batch.edge_index, "graph": batch.batch, "y": batch.y}


def collate_padded(graphs: list[Data]) -> Graphs:
    batch = collate(graphs)
    nodes, edges = len(batch["x"]), batch["edges"].shape[1]
    # The spare edges need a spare node to end at.
    bucket = next((bucket for bucket in BUCKETS if nodes < bucket[0] and edges <= bucket[1]), None)
    if bucket is None:
        raise ValueError(f"A batch of {nodes} nodes and {edges} edges fits none of {BUCKETS}. Add a larger bucket.")
    return {
        "x": F.pad(batch["x"], (0, 0, 0, bucket[0] - nodes)),
        "edges": F.pad(batch["edges"], (0, bucket[1] - edges), value=nodes),
        "graph": F.pad(batch["graph"], (0, bucket[0] - nodes), value=BATCH_SIZE),
        "y": F.pad(batch["y"], (0, BATCH_SIZE + 1 - len(graphs)), value=IGNORED),
    }


class Classifier(L.LightningModule):
    """A layer that mixes the graphs of a batch, such as batch norm, would see the padding."""

    def __init__(self) -> None:
        super().__init__()
        # GCNConv would add the self-loops with a boolean mask, whose result has no fixed shape. The data has them.
        self.layers = nn.ModuleList(GCNConv(width, 32, add_self_loops=False) for width in (4, 32))
        self.head = nn.Linear(32, 2)

    def training_step(self, batch: Graphs) -> Tensor:
        x = batch["x"]
        for layer in self.layers:
            x = F.gelu(layer(x, batch["edges"]))
        # Without `size`, the number of graphs would be read from the device.
        logits = self.head(global_mean_pool(x, batch["graph"], size=len(batch["y"])))
        loss = F.cross_entropy(logits, batch["y"], ignore_index=IGNORED)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def random_graph() -> Data:
    """The class shifts the features of the nodes."""
    nodes, label = int(torch.randint(4, 24, ())), torch.randint(2, (1,))
    edges = torch.randint(nodes, (2, int(torch.randint(nodes, 3 * nodes, ()))))
    return AddSelfLoops()(Data(x=torch.randn(nodes, 4) + label, edge_index=edges, y=label))


def train(collate_fn: Callable[[list[Data]], Graphs], **flags: object) -> L.Trainer:
    L.seed_everything(0, verbose=False)
    loader = DataLoader([random_graph() for _ in range(236)], BATCH_SIZE, shuffle=True, collate_fn=collate_fn)
    trainer = L.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, **flags)
    trainer.fit(Classifier(), loader)
    return trainer


if __name__ == "__main__":
    print(train(collate_padded, strategy=sparkgap.SingleDeviceXLAStrategy()).strategy.report())
