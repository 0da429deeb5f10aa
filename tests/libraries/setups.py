"""A model of each library, used as its documentation shows, on tiny data of fixed shapes.

Each function takes arguments for the Trainer, trains for `BATCHES` batches, and returns the module and the Trainer.
A library is imported only by the function that needs it. benchmarks/libraries.py times the same functions.
"""

import os
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

# No library may ask a server for its latest version or for weights.
os.environ.update(LIGHTLY_DID_VERSION_CHECK="True", HF_HUB_OFFLINE="1")

BATCHES = 30
QUIET = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}


class Setup(NamedTuple):
    function: Callable
    package: str
    draws: bool
    """Whether it draws on the device, with no setting to stop that."""

    def __call__(self, **flags):
        L.seed_everything(0, verbose=False)
        return self.function(**{**QUIET, **flags})

    @property
    def lightning(self):
        return import_module(self.package)

    def strategy(self, **options):
        ours = import_module("sparkgap.standalone" if self.package == "pytorch_lightning" else "sparkgap")
        return ours.SingleDeviceXLAStrategy(**options)


SETUPS: dict[str, Setup] = {}


def setup(package="lightning.pytorch", draws=False):
    return lambda function: SETUPS.setdefault(function.__name__, Setup(function, package, draws))


class Task(L.LightningModule):
    """Trains `net` with `loss(net, *batch)`."""

    def __init__(self, net, loss, lr=0.02):
        super().__init__()
        self.net, self.loss, self.lr = net, loss, lr

    def training_step(self, batch, batch_idx):
        loss = self.loss(self.net, *batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=self.lr, momentum=0.9)


def _fit(module, loader, flags):
    trainer = L.Trainer(max_epochs=1, **flags)
    trainer.fit(module, loader)
    return module, trainer


def _loader(size, *makers):
    """Each maker gets the number of rows."""
    return DataLoader(TensorDataset(*(make(BATCHES * size) for make in makers)), batch_size=size)


def _images(side):
    return lambda rows: torch.randn(rows, 3, side, side)


def _integers(end, *shape):
    return lambda rows: torch.randint(end, (rows, *shape))


def _wave(length):
    return (np.sin(np.arange(length) / 5) + 0.1 * np.random.randn(length)).astype(np.float32)


@setup()
def forecasting_nbeats(**flags):
    import pandas as pd
    from pytorch_forecasting import NBeats, TimeSeriesDataSet

    length = 16 * BATCHES + 29
    frame = pd.DataFrame({"time": np.arange(length), "value": _wave(length), "series": "a"})
    data = TimeSeriesDataSet(
        frame,
        time_idx="time",
        target="value",
        group_ids=["series"],
        time_varying_unknown_reals=["value"],
        max_encoder_length=24,
        max_prediction_length=6,
    )
    module = NBeats.from_dataset(data, widths=[16, 32], dropout=0.0, learning_rate=1e-3)
    # Its scheduler watches the validation loss.
    loaders = [data.to_dataloader(train=is_training, batch_size=16) for is_training in (True, False)]
    trainer = L.Trainer(max_epochs=1, limit_val_batches=1, num_sanity_val_steps=0, **flags)
    trainer.fit(module, *loaders)
    return module, trainer


@setup("pytorch_lightning")
def darts_tcn(**flags):
    from darts import TimeSeries
    from darts.models import TCNModel

    model = TCNModel(
        24, 6, num_filters=8, dropout=0.0, batch_size=16, n_epochs=1, random_state=0, pl_trainer_kwargs=flags
    )
    model.fit(TimeSeries.from_values(_wave(16 * BATCHES + 29)))
    return model.model, model.trainer


@setup(draws=True)
def scvi_scvi(**flags):
    from anndata import AnnData
    from scvi import settings
    from scvi.model import SCVI

    settings.seed = 0  # It shuffles the cells with a generator of its own.
    cells = AnnData(np.random.poisson(np.random.gamma(2, 2, 40), (32 * BATCHES, 40)).astype(np.float32))
    SCVI.setup_anndata(cells)
    model = SCVI(cells, n_hidden=32, n_latent=4)
    model.train(max_epochs=1, batch_size=32, train_size=1.0, **flags)
    return model.module, model.trainer


@setup()
def smp_unet(**flags):
    import segmentation_models_pytorch as smp

    net = smp.Unet("resnet18", encoder_weights=None, encoder_depth=3, decoder_channels=(16, 8, 8))
    dice = smp.losses.DiceLoss("binary")
    module = Task(net, lambda net, images, masks: dice(net(images), masks))
    return _fit(module, _loader(4, _images(16), _integers(2, 1, 16, 16)), flags)


def _backbone():
    layers = [nn.Conv2d(3, 16, 3, 2, bias=False), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def _two_views():
    images = torch.randn(16 * BATCHES, 3, 1, 1) + torch.randn(16 * BATCHES, 3, 16, 16)
    return DataLoader(TensorDataset(images, images.flip(-1) + 0.3 * torch.randn_like(images)), batch_size=16)


@setup()
def lightly_simclr(**flags):
    from lightly.loss import NTXentLoss
    from lightly.models.modules import SimCLRProjectionHead

    net, contrast = nn.Sequential(_backbone(), SimCLRProjectionHead(32, 32, 16)), NTXentLoss()
    return _fit(Task(net, lambda net, one, other: contrast(net(one), net(other))), _two_views(), flags)


@setup()
def lightly_moco(**flags):
    import copy

    from lightly.loss import NTXentLoss
    from lightly.models.modules import MoCoProjectionHead
    from lightly.models.utils import deactivate_requires_grad, update_momentum

    class MoCo(Task):
        def __init__(self):
            net = nn.Sequential(_backbone(), MoCoProjectionHead(32, 32, 16))
            super().__init__(net, NTXentLoss(memory_bank_size=(64, 16)))
            self.follower = copy.deepcopy(net)
            deactivate_requires_grad(self.follower)

        def training_step(self, batch, batch_idx):
            update_momentum(self.net, self.follower, m=0.9)
            return self.loss(self.net(batch[0]), self.follower(batch[1]).detach())

    return _fit(MoCo(), _two_views(), flags)


@setup()
def timm_convnext(**flags):
    import timm

    net = timm.create_model(
        "convnext_atto", num_classes=4, depths=(1, 1, 1, 1), dims=(8, 16, 24, 32), ls_init_value=0.1
    )
    module = Task(net, lambda net, images, labels: F.cross_entropy(net(images), labels), lr=0.005)
    return _fit(module, _loader(8, _images(32), _integers(4)), flags)


@setup()
def peft_lora(**flags):
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=32, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
    )
    net = get_peft_model(LlamaForCausalLM(config), LoraConfig(task_type="CAUSAL_LM", r=4))
    module = Task(net, lambda net, tokens: net(input_ids=tokens, labels=tokens).loss, lr=0.2)
    return _fit(module, _loader(4, _integers(32, 16)), flags)


@setup()
def geometric_gcn(**flags):
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader as GraphLoader
    from torch_geometric.nn import GCN

    class Nodes(Task):
        def training_step(self, batch, batch_idx):
            loss = F.cross_entropy(self.net(batch.x, batch.edge_index), batch.y)
            self.log("loss", loss, batch_size=batch.num_graphs)
            return loss

    def graph():
        starts = torch.randint(12, (30,))
        edges = torch.stack([starts, (starts + torch.randint(1, 12, (30,))) % 12])
        return Data(x=torch.randn(12, 8), edge_index=edges, y=torch.randint(3, (12,)))

    loader = GraphLoader([graph() for _ in range(4 * BATCHES)], batch_size=4)
    return _fit(Nodes(GCN(8, 16, num_layers=2, out_channels=3), None), loader, flags)


class GAN(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(8, 32), nn.LeakyReLU(0.2), nn.Linear(32, 16), nn.Tanh())
        self.critic = nn.Sequential(nn.Linear(16, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))

    def training_step(self, batch, batch_idx):
        (real,), (for_generator, for_critic) = batch, self.optimizers()
        fake = self.generator(torch.randn(len(real), 8).type_as(real))

        critic_loss = F.softplus(-self.critic(real)).mean() + F.softplus(self.critic(fake.detach())).mean()
        for_critic.zero_grad()
        self.manual_backward(critic_loss)
        for_critic.step()

        generator_loss = F.softplus(-self.critic(fake)).mean()
        for_generator.zero_grad()
        self.manual_backward(generator_loss)
        for_generator.step()
        self.log_dict({"critic": critic_loss, "generator": generator_loss})

    def configure_optimizers(self):
        return [torch.optim.Adam(net.parameters(), 1e-3, (0.5, 0.999)) for net in (self.generator, self.critic)]


@setup()
def gan(**flags):
    return _fit(GAN(), _loader(16, lambda rows: torch.rand(rows, 16)), flags)


@setup()
def packed_lstm(**flags):
    def loss(net, tokens, lengths, labels):
        packed = nn.utils.rnn.pack_padded_sequence(net["embed"](tokens), lengths.cpu(), True, enforce_sorted=False)
        return F.cross_entropy(net["head"](net["lstm"](packed)[1][0][-1]), labels)

    def lengths(rows):
        """Every batch has the same ones, in an order of its own, so the packed shape is fixed."""
        return torch.cat([torch.randperm(8) + 3 for _ in range(rows // 8)])

    net = nn.ModuleDict({"embed": nn.Embedding(20, 16), "lstm": nn.LSTM(16, 16, 2), "head": nn.Linear(16, 4)})
    return _fit(Task(net, loss, lr=0.1), _loader(8, _integers(20, 10), lengths, _integers(4)), flags)


@setup()
def transformer(**flags):
    def loss(net, source, target):
        mask = nn.Transformer.generate_square_subsequent_mask(target.shape[1] - 1, device=target.device)
        states = net["body"](net["embed"](source), net["embed"](target[:, :-1]), tgt_mask=mask)
        return F.cross_entropy(net["head"](states).flatten(0, 1), target[:, 1:].flatten())

    body = nn.Transformer(32, 2, 1, 1, dim_feedforward=64, dropout=0.0, batch_first=True)
    net = nn.ModuleDict({"embed": nn.Embedding(20, 32), "body": body, "head": nn.Linear(32, 20)})
    return _fit(Task(net, loss), _loader(8, _integers(20, 10), _integers(20, 9)), flags)
