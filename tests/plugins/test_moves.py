"""Modules that the user moves, loads or rebuilds during a run."""

import copy
import io

import lightning as L
import pytest
import torch
from harness import Net, device_fabric, fabric_matches_cpu, loader, matches_cpu
from torch import nn
from torch.nn.utils import parametrize

pytestmark = pytest.mark.xla


def visit_the_host(module):
    device = module.device
    module.cpu()
    module.seen.append(module.net(torch.ones(1, 16)).detach())
    module.to(device)


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_after_backward", "on_before_backward"])
def test_a_module_that_visits_the_host_goes_on_training(hook, replay):
    model = type("Model", (Net,), {hook: lambda self, *_: visit_the_host(self)})
    run = matches_cpu(model, replay, max_steps=3, accumulate_grad_batches=2)
    assert run.report.replayed_steps == 6 * replay * (hook != "on_before_backward")


def test_a_new_module_keeps_its_tie_and_its_optimizer_when_it_joins():
    class Growing(Net):
        def on_train_start(self):
            head = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
            head[2].weight = head[0].weight
            self.optimizers().add_param_group({"params": head.parameters()})
            self.net.append(head.to(self.device))

    head = matches_cpu(Growing, max_steps=3).module.net[-1]
    assert head[2].weight is head[0].weight


def test_a_move_to_where_a_module_is_leaves_the_step_whole():
    class Careful(Net):
        def loss(self, batch):
            self.net.to(batch[0].device)
            return super().loss(batch)

    assert matches_cpu(Careful, max_steps=3).steps == (3, 0)


def test_a_copy_that_moves_leaves_the_module_where_it_is():
    class Copying(Net):
        def on_train_batch_end(self, *_):
            self.seen.append(copy.deepcopy(self.net).cpu()(torch.ones(1, 16)).detach())

    assert matches_cpu(Copying, max_steps=3).steps == (3, 0)


@pytest.mark.parametrize("replay", [True, False])
def test_a_module_may_leave_the_device_before_the_backward_pass(replay):
    class Offloading(Net):
        def __init__(self):
            super().__init__()
            self.apart = [nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))]

        def training_step(self, batch, batch_idx):
            (critic,) = self.apart
            loss = critic.to(self.device)(self.net(batch[0]))[:, 0].mean()
            critic.cpu()
            return loss

        def on_train_end(self):
            self.seen.append([each.grad for each in self.apart[0].parameters()])

    stock = nn.Module._apply
    matches_cpu(Offloading, replay, max_steps=3)
    assert nn.Module._apply is stock


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("spell", [str, torch.device])
def test_a_file_is_loaded_onto_the_device(spell, is_zip):
    class Loading(Net):
        def on_train_batch_end(self, *_):
            teacher, file = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), io.BytesIO()
            saved = {"state": teacher.state_dict(), "module": teacher, "twice": [teacher[0].bias] * 2}
            torch.save(saved, file, _use_new_zipfile_serialization=is_zip)
            file.seek(0)
            loaded = torch.load(file, map_location=spell(self.device), weights_only=False)
            tensors = [*loaded["state"].values(), *loaded["module"].state_dict().values(), *loaded["twice"]]
            assert {tensor.device for tensor in tensors} == {self.device}
            assert loaded["state"]._metadata == saved["state"]._metadata
            assert loaded["twice"][0] is loaded["twice"][1] and type(loaded["twice"][0]) is nn.Parameter
            self.seen.append(tensors)

    matches_cpu(Loading, max_steps=1)


@pytest.mark.parametrize("place", [None, "cpu"])
def test_a_file_in_the_legacy_format_has_the_devices_values(place):
    class Saving(Net):
        def on_train_batch_end(self, *_):
            torch.save([self.state_dict(), self.net], file := io.BytesIO(), _use_new_zipfile_serialization=False)
            state, net = torch.load(io.BytesIO(file.getvalue()), place, weights_only=False)
            self.seen.append([state, net.state_dict(), net[0].weight.requires_grad])

    matches_cpu(Saving, max_steps=2)


def test_loaded_tensors_share_their_memory_as_in_the_file():
    class Loading(Net):
        def on_train_batch_end(self, *_):
            weight, file = torch.ones(3), io.BytesIO()
            torch.save({"encoder": weight, "decoder": weight.detach()}, file)
            file.seek(0)
            loaded = torch.load(file, map_location=self.device)
            loaded["encoder"].mul_(2)
            self.seen.append(loaded["decoder"].tolist())

    assert matches_cpu(Loading, max_steps=1).module.seen == [[2, 2, 2]]


def test_a_sparse_tensor_in_a_file_is_refused_by_name():
    torch.save({"edges": torch.eye(2).to_sparse()}, file := io.BytesIO())
    file.seek(0)
    with device_fabric() as fabric, pytest.raises(NotImplementedError, match="sparse tensor"):
        fabric.setup(nn.Linear(1, 1))
        torch.load(file, map_location=fabric.device)


def test_a_buffer_that_reads_the_bits_of_another_keeps_its_type():
    class Hashing(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(3))
            self.register_buffer("bits", self.scale.view(torch.int32))

    assert matches_cpu(Hashing, max_steps=1).module.bits.dtype == torch.int32


@pytest.mark.parametrize("replay", [True, False])
def test_a_parametrization_comes_and_goes(replay):
    class Bounded(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 1:
                parametrize.register_parametrization(self.net[0], "weight", nn.Tanh())
            elif batch_idx == 3:
                parametrize.remove_parametrizations(self.net[0], "weight")

    matches_cpu(Bounded, replay, max_steps=5)


def test_a_fabric_loop_goes_on_after_a_visit_to_the_host_and_a_load():
    def train(fabric):
        L.seed_everything(0, verbose=False)
        plain = Net().net
        module, optimizer = fabric.setup(plain, torch.optim.Adam(plain.parameters(), lr=0.1))
        for x, y in fabric.setup_dataloaders(loader(3)):
            fabric.backward(nn.functional.cross_entropy(module(x), y))
            optimizer.step()
            torch.save({name: value / 2 for name, value in plain.cpu().state_dict().items()}, file := io.BytesIO())
            file.seek(0)
            plain.to(fabric.device).load_state_dict(torch.load(file, map_location=fabric.device))
        return [each.detach().cpu() for each in plain.parameters()]

    fabric_matches_cpu(train)
