"""A step skips its look at each weight and view while none has moved, so no way of moving one may go unnoticed."""

from collections import UserDict, defaultdict

import pytest
import torch
from harness import Net, fit, matches_cpu
from torch import nn

from sparkgap.engines.packs import Pack
from sparkgap.replay.update import gathering, optimizers

pytestmark = pytest.mark.xla

MOVES = {
    "t_": lambda view, _: view.t_(),
    "swapaxes_": lambda view, _: view.swapaxes_(0, 1),
    "as_strided_": lambda view, _: view.as_strided_((2, 2), (2, 1), 0),
    "unsqueeze_": lambda view, _: view.unsqueeze_(0),
    "set_": lambda view, other: view.set_(other),
    "data": lambda view, other: setattr(view, "data", other),
    "swap_tensors": torch.utils.swap_tensors,
}


@pytest.mark.parametrize("move", MOVES)
def test_a_pack_notices_a_move_of_a_view_and_no_other(runtime, move):
    flat, *others = runtime.upload([torch.arange(8.0), *torch.ones(3, 2, 2)])
    pack = Pack(flat, [torch.Size([2, 2])] * 2, runtime)
    assert pack.is_intact()
    MOVES[move](others[0], others[1])
    assert pack.is_intact()
    MOVES[move](pack.views[1], others[2])
    assert not pack.is_intact() and not pack.is_intact()


def test_a_pack_notices_a_swap_of_two_of_its_views(runtime):
    pack = Pack(*runtime.upload([torch.arange(4.0)]), [torch.Size([2])] * 2, runtime)
    torch.utils.swap_tensors(*pack.views)
    assert not pack.is_intact()


@pytest.mark.engine("jax")
def test_a_pack_outlasts_a_move_to_where_it_is(runtime):
    pack = Pack(*runtime.upload([torch.arange(4.0)]), [torch.Size([2])] * 2, runtime)
    pack.views[0].data = pack.views[0].data.to(runtime.device)
    assert pack.is_intact()


@pytest.mark.engine("jax")
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize(
    "change",
    [
        *(torch.Tensor.set_, torch.Tensor.squeeze_, lambda x: x.squeeze_(0), lambda x: x.squeeze_([0])),
        *(lambda x: x.resize_(9), lambda x: x.resize_as_(x.new_ones(9))),
        *(lambda x: x.set_(x.untyped_storage()), lambda x: x.set_(x.untyped_storage(), 1, (2,), (1,))),
        *(lambda x: x.set_(x.clone(), 1, (2,), (1,)), lambda x: torch.neg(x.new_ones(9), out=x)),
    ],
)
def test_each_other_change_of_shape_or_memory_counts(runtime, change):
    (tensor,) = runtime.upload([torch.ones(1, 4)])
    before = runtime.arrangement()
    tensor.mul_(2).t().sum().item()
    assert runtime.arrangement() == before
    change(tensor)
    assert runtime.arrangement() != before


def replace_an_entry(optimizer, one, _):
    optimizer.state[one] = {name: value * 2 for name, value in optimizer.state[one].items()}


def exchange_entries(optimizer, one, other):
    optimizer.state[one], optimizer.state[other] = optimizer.state[other], optimizer.state[one]


def replace_the_table(optimizer, *_):
    optimizer.state = defaultdict(dict)


def use_a_table_that_is_no_dictionary(optimizer, *_):
    optimizer.state = UserDict(optimizer.state)


def give_the_count_other_data(optimizer, one, _):
    optimizer.state[one]["step"].data = torch.tensor(1.0)


def leave_a_weight_out(optimizer, *_):
    del optimizer.state[optimizer.param_groups[0]["params"].pop()]


def move_a_weight_to_the_next_group(optimizer, *_):
    first, second = (group["params"] for group in optimizer.param_groups)
    second.insert(0, first.pop())


def share_memory(_, one, other):
    one.data = other.data


def exchange_memory(_, one, other):
    one.data, other.data = other.data, one.data


class Grouped(Net):
    change = None

    def build(self):
        return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4))

    def configure_optimizers(self):
        groups = [{"params": self.net[:3].parameters()}, {"params": self.net[3:].parameters(), "lr": 0.03}]
        optimizer = torch.optim.AdamW(groups, lr=0.01)
        optimizer.state[self.net[0].weight]  # A look leaves an empty entry, which the first step fills.
        return optimizer

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 3 and self.change:
            type(self).change(self.trainer.optimizers[0], self.net[0].weight, self.net[2].weight)


@pytest.mark.parametrize(
    "change",
    [
        *(replace_an_entry, exchange_entries, replace_the_table, use_a_table_that_is_no_dictionary),
        *(give_the_count_other_data, leave_a_weight_out, move_a_weight_to_the_next_group),
        *(share_memory, exchange_memory),
    ],
)
def test_a_change_after_steps_without_any_gets_the_cpus_result(change):
    matches_cpu(type("Changing", (Grouped,), {"change": change}), limit_train_batches=6)


def test_a_steady_step_looks_at_no_weight_and_no_view(monkeypatch):
    def noting(owner, name, counts=lambda *_: True):
        stock = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: looks.extend([name] * counts(*args)) or stock(*args))

    class Looking(Grouped):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.seen.append(set(looks))
            looks.clear()
            if batch_idx == 4:
                batch[0].t_()

    looks = []
    noting(Pack, "_find_places", lambda pack: not pack.flat.is_cpu)
    noting(optimizers, "_choose")
    noting(gathering, "_columns")
    seen = fit(Looking, "require", limit_train_batches=7).module.seen
    assert seen[3:] == [set(), set(), {"_find_places", "_choose", "_columns"}, set()]
