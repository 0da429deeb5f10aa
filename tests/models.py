"""The models of the parity suite."""

import torch
from harness import Evaluated, Net, loader
from torch import nn
from torch.nn import functional as F


class Gentle(Evaluated):
    def configure_optimizers(self):
        # With the default eps, rounding in a gradient that should be zero decides the direction of a whole update.
        return torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-3)


class MLP(Gentle):
    pass


class CNN(Gentle):
    def build(self):
        return nn.Sequential(
            nn.Unflatten(1, (1, 4, 4)),
            *(nn.Conv2d(1, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(24, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)),
        )


class Decoder(Gentle):
    """Made of layers that torch_xla gets wrong."""

    def build(self):
        return nn.Sequential(
            *(nn.Unflatten(1, (4, 2, 2)), nn.Conv2d(4, 8, 1), nn.ELU(), nn.PixelShuffle(2)),
            *(nn.Upsample(scale_factor=1.7), nn.Conv2d(2, 2, 1), nn.ReLU6()),
            *(nn.Upsample(scale_factor=2), nn.Upsample(scale_factor=0.3, mode="bilinear")),
            *(nn.Flatten(), nn.Linear(18, 4)),
        )


class Transformer(Gentle):
    def build(self):
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True, norm_first=True, activation="gelu")
        net = nn.Sequential(nn.Embedding(10, 16), layer, nn.Linear(16, 10, bias=False))
        net[2].weight = net[0].weight
        return net

    def loss(self, batch):
        tokens = (batch[0] > 0).long() * 4 + batch[1][:, None]
        return F.cross_entropy(self.net(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


class LSTM(Gentle):
    cell = nn.LSTM

    def build(self):
        return nn.ModuleList([self.cell(4, 8, num_layers=2, batch_first=True), nn.Linear(8, 4)])

    def loss(self, batch):
        return F.cross_entropy(self.net[1](self.net[0](batch[0].view(-1, 4, 4))[0][:, -1]), batch[1])


class GAN(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.LeakyReLU(), nn.Linear(8, 16))

    def training_step(self, batch, batch_idx):
        for_generator, for_critic = self.optimizers()
        noise = torch.randn(len(batch[0]), 4).to(batch[0])
        with self.toggled_optimizer(for_generator):
            fooling = F.softplus(-self.net(self.generator(noise))).mean()
            self.manual_backward(fooling)
            for_generator.step()
            for_generator.zero_grad()
        with self.toggled_optimizer(for_critic):
            telling = (F.softplus(self.net(self.generator(noise).detach())) + F.softplus(-self.net(batch[0]))).mean()
            self.manual_backward(telling)
            self.clip_gradients(for_critic, 0.2, "norm")
            for_critic.step()
            for_critic.zero_grad()
        self.log_dict({"fooling": fooling, "telling": telling}, prog_bar=True)

    def configure_optimizers(self):
        adam = torch.optim.Adam(self.generator.parameters(), lr=0.01, betas=(0.5, 0.999), eps=1e-3)
        return adam, torch.optim.RMSprop(self.net.parameters(), lr=0.003, eps=1e-3)


class Block(nn.Module):
    """No count of ranks divides its width."""

    def __init__(self, last):
        super().__init__()
        self.inner, self.last = nn.Linear(15, 15), last

    def forward(self, x):
        return self.last(self.inner(x)) + x


class Blocks(nn.Sequential):
    def __init__(self, last=nn.Tanh):
        super().__init__(nn.Linear(16, 15), Block(last()), Block(last()), nn.Linear(15, 4))


class Stacked(Evaluated):
    """What jobs under FSDP train, with their global batch."""

    def build(self):
        return Blocks()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-3, weight_decay=0.1)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]

    def train_dataloader(self):
        return torch.utils.data.DataLoader(loader().dataset, 16)


class ByHand:
    """A mix-in for manual optimization."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class Thawing:
    """A mix-in whose layer is frozen for three batches."""

    layer = 0

    def __init__(self):
        super().__init__()
        self.net[self.layer].requires_grad_(False)

    def on_train_batch_start(self, batch, batch_idx):
        self.net[self.layer].requires_grad_(batch_idx >= 3)


class Experts(Gentle):
    def build(self):
        from transformers import MixtralConfig, MixtralForCausalLM

        sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        counts = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 4}
        model = MixtralForCausalLM(MixtralConfig(**sizes, **counts, initializer_range=0.3))
        model.activation_checkpointing_enable()
        return model

    def loss(self, batch):
        tokens = (batch[0] > 0).long() * 4 + batch[1][:, None]
        return self.net(input_ids=tokens, labels=tokens).loss
