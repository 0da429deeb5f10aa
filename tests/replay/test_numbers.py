"""Numbers as people compute them within a step: with NumPy, from reads and from the Trainer. None is a break."""

import math
import random

import numpy as np
import pytest
import torch
from harness import InPieces, Net, fit, loader, marked_line, matches_cpu
from torch.autograd import Variable

pytestmark = pytest.mark.xla


class Computing(Net):
    def on_train_start(self):
        self.weight, self.count, self.schedule = np.float64(0.3), np.int64(2), np.linspace(0, 1, 8)

    def train_dataloader(self):
        return loader(7)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        results = self.compute(loss, batch[1], batch_idx)
        self.seen.append([each.detach() if torch.is_tensor(each) else each for each in results])
        return loss + 0.1 * results[0]


def numpys_scalars(self, loss, labels, step):
    scaled, product = loss.detach().bfloat16(), self.weight
    scaled *= self.weight
    product *= loss
    beside = [self.weight / loss, labels * self.weight, labels / self.count, labels.int().sum() * self.count]
    return [product, scaled, *beside, (labels > 0) * self.count, loss > self.weight, self.count / 3]


def numpys_constants(self, loss, labels, step):
    rows = labels.view(-1, np.prod((2, 2)))[: int(np.ceil(1.5))]
    return [0.5 * np.log(2 * np.pi) * loss, rows + 0, torch.full_like(loss, np.log(2)), torch.tensor(np.log(2))]


def schedules(self, loss, labels, step):
    ramp = np.exp(-5 * (1 - np.clip(step, 0, 5) / 5) ** 2)
    return [loss * ramp, loss * self.schedule[step], loss * (1 - math.exp(-step / 3)), np.cos(np.pi * step / 7)]


def the_trainers(self, loss, labels, step):
    data = self.trainer.train_dataloader
    return [loss * step / len(data), loss / len(data.dataset), loss * self.lr_schedulers().get_last_lr()[0]]


def reads(self, loss, labels, step):
    changed = loss.detach().clone()
    number = changed.item()
    changed.zero_()
    counts = [labels.int().sum() * labels.sum().item(), (labels > 0) + labels.sum().item(), labels / len(labels)]
    none = loss / max((labels > 9).sum().item(), 1)
    return [loss / loss.item(), number - labels, loss.bfloat16() * float(loss), none, *counts]


def old_spellings(self, loss, labels, step):
    copy = labels.type(torch.LongTensor).to(self.device) + 1
    constant = Variable(loss, requires_grad=False)
    return [pow(loss, 2) * Variable(loss) + loss.type(torch.FloatTensor).type_as(loss), pow(2, constant), copy]


def draws(self, loss, labels, step):
    share, unused = np.random.beta(0.4, 0.4), random.random() * 0
    np.random.rand()
    share = max(share, 1 - share)
    self.log("share", share)
    drawn = [random.uniform(0, step), np.random.rand(), torch.rand(1).item(), type(share) is float, unused]
    return [share * loss, loss[None][torch.ones_like(loss[None]) * random.random() > 0.5].sum(), *drawn]


def floats_of_the_host(self, loss, labels, step):
    return [loss * float(np.exp(-step / 3)), loss * math.log(step + 2), math.log10(10**step), self.weight.item()]


WHOLE = [numpys_scalars, numpys_constants, schedules, the_trainers, reads, old_spellings, draws, floats_of_the_host]


@pytest.mark.parametrize("compute", WHOLE)
def test_replayed_whole_with_the_cpus_values_and_dtypes(compute):
    run = matches_cpu(type("Model", (Computing,), {"compute": compute}), "require", tolerance=1e-4)
    assert run.steps == (7, 0) and run.report.compiles <= 3


@pytest.mark.parametrize("compute", [numpys_scalars, schedules, the_trainers])
def test_in_pieces(compute):
    run = matches_cpu(type("Model", (Computing,), {"compute": compute}), callbacks=lambda: [InPieces()], tolerance=1e-4)
    assert run.report.pieced_steps == 7


def test_a_branch_on_a_draw_is_a_break_that_names_the_draw():
    class Tossing(Computing):
        def compute(self, loss, labels, step):
            chance = random.random()  # here
            return [loss if chance < 0.5 else -loss]

    assert matches_cpu(Tossing).steps == (0, 7)
    with pytest.raises(RuntimeError, match=f"{marked_line(Tossing)} draws from the generator"):
        fit(Tossing, "require")


def test_draws_of_floats_and_integers_keep_their_order():
    class Drawing(Computing):
        def compute(self, loss, labels, step):
            return [loss, random.random(), random.randint(1, 99), random.uniform(0, b=1)]

    matches_cpu(Drawing, max_steps=2)


def test_the_type_of_numpys_scalar_is_not_guessed():
    class Asking(Computing):
        def compute(self, loss, labels, step):
            return [loss, isinstance(self.weight, float), isinstance(np.exp(1.0), np.ndarray)]

    assert matches_cpu(Asking, max_steps=1).module.seen[0][1:] == [True, False]


def test_a_dataset_that_grows_is_counted_again():
    class Growing(Computing):
        def on_train_batch_start(self, batch, batch_idx):
            self.data = torch.utils.data.Subset(range(9), [0, 1]) if batch_idx == 0 else self.data
            self.data.indices += [2] * (batch_idx == 4)

        def compute(self, loss, labels, step):
            return [loss / len(self.data)]

    assert matches_cpu(Growing).steps == (7, 0)
