"""Ask whether a transformer of 1.3 billion weights fits on a TPU, without giving it any memory here.

sparkgap preflight examples/preflight_gpt.py:build --tpu v5e-1 v5e-8 v6e-8 --sharding fsdp --precision bf16-mixed
"""

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn import functional as F

WORDS, WIDTH, LAYERS, LENGTH = 32000, 4096, 5, 512


class LanguageModel(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 32, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
        self.tokens = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)

    def training_step(self, batch: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, self.device)
        logits = self.head(self.blocks(self.tokens(batch[:, :-1]), mask, is_causal=True))
        return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-4)


def build() -> tuple[L.LightningModule, Tensor]:
    with torch.device("meta"):
        module = LanguageModel()
    return module, torch.randint(WORDS, (4, LENGTH + 1))
