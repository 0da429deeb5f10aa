"""The model that `sparkgap doctor` trains, and how two runs of it are compared."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

Weights = Mapping[str, Tensor]


class Result(NamedTuple):
    name: str
    passed: bool
    detail: str


class Probe(L.LightningModule):
    """A convolution with batch norm, attention, layer norm, and an embedding that is tied to the head."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.tokens = nn.Embedding(12, 16)
        self.mixer = nn.Sequential(nn.Conv1d(16, 16, 3, padding=1, bias=False), nn.BatchNorm1d(16), nn.GELU())
        self.norm = nn.Sequential(nn.LayerNorm(16), nn.Dropout(dropout))
        self.head = nn.Linear(16, 12, bias=False)
        self.head.weight = self.tokens.weight

    def training_step(self, batch: list[Tensor]) -> Tensor:
        x = self.mixer(self.tokens(batch[0]).transpose(1, 2)).transpose(1, 2)
        x = x + F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1).float(), batch[0].roll(1, 1).flatten())

    def configure_optimizers(self) -> Any:
        # A large eps keeps rounding in a gradient near zero from deciding the direction of an update.
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.03, eps=1e-2)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]

    def train_dataloader(self) -> DataLoader[Any]:
        text = torch.randint(12, (32, 8), generator=torch.Generator().manual_seed(0))
        return DataLoader(TensorDataset(text), batch_size=8, shuffle=True)


def fit(dropout: float = 0.0, epochs: int = 2, resume_from: Path | None = None, **options: Any) -> L.Trainer:
    L.seed_everything(0, verbose=False)
    trainer = L.Trainer(max_epochs=epochs, barebones=True, **{"devices": 1, **options})
    trainer.fit(Probe(dropout), ckpt_path=resume_from)
    return trainer


def difference(expected: L.Trainer, actual: L.Trainer) -> float:
    L.seed_everything(0, verbose=False)
    return largest_error(
        *(each.state_dict() for each in (Probe(0), expected.lightning_module, actual.lightning_module))
    )


def largest_error(start: Weights, expected: Weights, actual: Weights) -> float:
    """In a weight or buffer, as a share of how far training moved that tensor. NaN if any is."""
    errors = [
        (end - actual[name]).float().norm() / (end - start[name]).float().norm() for name, end in expected.items()
    ]
    return torch.stack(errors).max().item()


def judged(name: str, check: Callable[[], float], limit: float) -> Result:
    try:
        difference = check()
    except Exception as error:
        return Result(name, False, f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")
    return Result(name, difference <= limit, f"relative error {difference:.1e}, limit {limit:g}")
