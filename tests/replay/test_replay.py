"""What replay costs, in compiles, executions and transfers."""

import gc
import random

import pytest
import torch
from harness import Counts, Net, assert_same, fit, in_new_process, loader, matches_cpu
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler

from sparkgap.core.torch_private import storage_id

pytestmark = pytest.mark.xla

OPTIMIZERS = {
    "sgd": lambda groups: SGD(groups, lr=0.1),
    "momentum": lambda groups: SGD(groups, lr=0.1, momentum=0.9, dampening=0.2, weight_decay=0.1),
    "nesterov": lambda groups: SGD(groups, lr=0.1, momentum=0.9, nesterov=True, maximize=True),
    "adam": lambda groups: Adam(groups, lr=0.01, weight_decay=0.1),
    "amsgrad": lambda groups: Adam(groups, lr=0.01, amsgrad=True, betas=(0.5, 0.5)),
    "adamw": lambda groups: AdamW(groups, lr=0.01),
    "fused": lambda groups: AdamW(groups, lr=0.01, fused=True),
    "tensor lr": lambda groups: AdamW(groups, lr=torch.tensor(0.01)),
}


def counted(make, replay=True, **options):
    counts = Counts()
    return fit(make, replay, callbacks=lambda: [counts], **options), counts


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_is_one_program_whatever_the_schedule(name):
    class Scheduled(Net):
        def build(self):  # One weight is too big to be packed with the others.
            return nn.Sequential(nn.Linear(16, 1100), nn.Tanh(), nn.Linear(1100, 4))

        def configure_optimizers(self):
            groups = [{"params": self.net[0].parameters()}, {"params": self.net[2].parameters(), "weight_decay": 0}]
            optimizer = OPTIMIZERS[name](groups)
            cycle = name not in ("sgd", "tensor lr")
            schedule = lr_scheduler.OneCycleLR(optimizer, [0.003, 0.001], total_steps=12, cycle_momentum=cycle)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    run, counts = counted(Scheduled, "require")
    assert_same(run.observed(), fit(Scheduled, "cpu").observed(), 1e-4)
    assert (run.steps, run.report.notes, run.warnings) == ((12, 0), [], [])
    assert counts.per_step("compiles")[0] <= 1 and counts.per_step("compiles")[1:] == [0] * 10
    assert counts.per_step("executions") == [1] * 11
    assert counts.per_step("downloads")[1:] == [1] * 10  # The first step may gather small parameters on the host.
    assert counts.per_step("uploads")[2:] == [1] * 9  # Small values that last are sent for good in the second step.


@pytest.mark.parametrize("replay", [True, False])
def test_a_learning_rate_that_meets_other_constants_compiles_nothing(replay):
    class Sweeping(Net):
        def on_train_batch_start(self, batch, batch_idx):
            rates = [0.01, 0.02, 0.03, 0.04, 1e-8, 0.0, 1.0, 0.9, 0.999, 0.1, 0.01, 1e-3]
            self.trainer.optimizers[0].param_groups[0]["lr"] = rates[batch_idx]

    assert sum(counted(Sweeping, replay)[1].per_step("compiles")[3:]) == 0


def test_small_parameters_fill_several_packs_of_which_one_may_dissolve():
    class Wide(Net):
        def build(self):
            return nn.Sequential(nn.Linear(16, 64), *(nn.Linear(64, 64) for _ in range(18)), nn.Linear(64, 4))

        def on_train_batch_start(self, batch, batch_idx):
            self.net[0].bias.requires_grad_(batch_idx != 2)

        def on_train_batch_end(self, *_):
            state = self.trainer.optimizers[0].state.values()
            memories.append(len({storage_id(entry["exp_avg"]) for entry in state}))

    memories = []
    matches_cpu(Wide, limit_train_batches=4, tolerance=2e-4)
    assert memories[4:] == [2, 2, 33, 33]  # The first pack has 16 layers.


def test_packed_state_and_gradients_reach_a_checkpoint_and_the_host_without_a_program():
    class Saving(Net):
        def on_train_end(self):
            marks.append(Counts.now())
            self.trainer.save_checkpoint("last.ckpt")

    marks = []
    run = fit(Saving, limit_train_batches=3)
    assert [Counts.now()[name] - marks[0][name] for name in ("compiles", "executions")] == [0, 0]
    saved = torch.load("last.ckpt")["optimizer_states"][0]["state"]
    grads = [parameter.grad for parameter in run.module.parameters()]
    expected = fit(Saving, "cpu", limit_train_batches=3)
    assert_same(saved, expected.trainer.optimizers[0].state_dict()["state"], 2e-5)
    assert_same(grads, [parameter.grad for parameter in expected.module.parameters()], 2e-5)
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in (*grads, saved[0]["exp_avg"]))


def test_weights_are_updated_in_the_buffers_that_they_had(engine):
    class Watched(Net):
        def build(self):  # Buffers of one size can be mixed up, which costs a copy of each.
            return nn.Sequential(nn.Linear(16, 130), *(nn.Linear(130, 130) for _ in range(3)))

        def on_train_batch_end(self, *_):
            state = self.trainer.optimizers[0].state
            tensors = [tensor for layer in self.net[1:] for tensor in (layer.weight, state[layer.weight]["exp_avg"])]
            self.seen.append(engine.addresses(tensors))

    assert len(set(fit(Watched).module.seen)) == 1


@pytest.mark.parametrize("replay", [True, False])
def test_many_logged_values_cost_one_download(replay):
    class Talkative(Net):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.log_dict({f"value {index}": loss * (index + 2) for index in range(5)}, prog_bar=True)
            return loss

    assert counted(Talkative, replay)[1].per_step("downloads")[1:] == [1] * 10


def test_reading_the_loss_costs_no_download_of_its_own_and_sees_changes():
    class Reading(Net):
        def on_train_batch_end(self, outputs, *_):
            self.seen.append(outputs["loss"].item())

    class Changing(Net):
        def on_train_batch_end(self, outputs, *_):
            loss = outputs["loss"]
            self.seen += [loss.item(), loss.mul_(2).item(), loss.copy_(torch.tensor(5.0)).item()]

    assert counted(Reading, log_every_n_steps=50)[1].per_step("downloads")[1:] == [1] * 10
    matches_cpu(Changing, log_every_n_steps=50)


def test_a_short_last_batch_has_one_more_program():
    class Uneven(Net):
        def build(self):
            return nn.Sequential(nn.Linear(16, 37, bias=False), nn.BatchNorm1d(37), nn.ReLU(), nn.Linear(37, 4))

        def train_dataloader(self):
            return loader(4, extra_rows=3, shuffle=True)

    run, counts = counted(Uneven, max_epochs=3)
    assert_same(run.observed(), fit(Uneven, "cpu", max_epochs=3).observed(), 2e-5)
    assert run.steps == (15, 0)
    assert counts.per_step("compiles") == [1, 0, 0, 0, 1] + [0] * 9


@pytest.mark.parametrize("replay", [True, False])
def test_dropout_draws_a_new_mask_at_every_step_and_follows_the_seed(replay):
    class Masked(Net):
        def training_step(self, batch, batch_idx):
            masks = [nn.functional.dropout(torch.ones(400, device=self.device), 0.25) for _ in range(2)]
            return {"loss": self.loss(batch), "masks": torch.stack(masks)}

        def on_train_batch_end(self, outputs, *_):
            self.seen += outputs["masks"].cpu()

    first, again, other = (torch.stack(fit(Masked, replay, seed=seed).module.seen) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert len(torch.cat([first, other]).unique(dim=0)) == 48
    assert first.unique().tolist() == pytest.approx([0, 4 / 3]) and first.mean().item() == pytest.approx(1, abs=0.03)


def test_replay_false_traces_without_a_word():
    run = matches_cpu(Net, False)
    assert (run.steps, run.report.fallbacks, run.warnings) == ((0, 12), [], [])


def test_the_report_counts_what_the_device_compiled():
    class Unseen(Net):
        def build(self):
            return nn.Linear(16, 47)

    before = Counts.now()["compiles"]
    report = fit(Unseen).report
    assert 0 < report.compiles == Counts.now()["compiles"] - before


@pytest.mark.engine("torch_xla")
def test_a_program_that_left_torch_xlas_cache_is_compiled_again():
    in_new_process(
        """
        import harness, torch

        class Evicting(harness.Net):
            def on_train_batch_end(self, outputs, batch, batch_idx):
                for size in range(2, 8) if batch_idx == 5 else ():
                    torch.ones(size, device=self.device).sum().item()

        assert harness.matches_cpu(Evicting).steps == (12, 0)
        """,
        XLA_COMPILATION_CACHE_SIZE="4",
    )


def test_steps_leave_no_tensors_behind():
    class Census(Net):
        def on_train_epoch_end(self):
            gc.collect()
            self.seen.append(sum(type(value) is torch.Tensor for value in gc.get_objects()))

    census = fit(Census, max_epochs=4, logger=False).module.seen
    assert census[1] == census[3]


@pytest.mark.parametrize("seed", range(4))
def test_random_changes_between_steps_give_the_cpus_result(seed):
    class Meddling(Net):
        def configure_optimizers(self):
            self.rng = random.Random(seed)
            return OPTIMIZERS[("momentum", "amsgrad", "adamw", "adam")[seed]](self.parameters())

        def on_train_batch_start(self, batch, batch_idx):
            optimizer, parameter = self.trainer.optimizers[0], self.rng.choice(list(self.parameters()))
            match self.rng.randrange(7):
                case 0:
                    optimizer.param_groups[0]["lr"] *= self.rng.uniform(0.5, 1.2)
                case 1:
                    parameter.data.mul_(0.9)
                case 2:
                    optimizer.state.pop(parameter, None)
                case 3:
                    self.net[0].bias.requires_grad_(not self.net[0].bias.requires_grad)
                case 4:
                    self.seen.append([parameter.grad, parameter.detach().clone()])
                case 5:
                    optimizer.load_state_dict(optimizer.state_dict())

    assert matches_cpu(Meddling, max_epochs=2, tolerance=1e-4).steps == (24, 0)
