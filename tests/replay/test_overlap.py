"""The host goes on to the next batch while the device works, and nobody sees older values for it."""

import copy
import pickle

import pytest
import torch
from harness import Counts, Evaluated, Net, assert_same, fit, loader, matches_cpu
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassRecall

pytestmark = pytest.mark.xla


class Appending(Net):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True)
        self.seen.append(loss.detach())
        self.log_dict({"twice": 2 * loss})
        self.seen.extend([batch[1].sum()])
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert len(self.seen) == 2 * (self.trainer.global_step)


@pytest.mark.parametrize("module", [Net, Appending])
@pytest.mark.parametrize(
    ("is_host", "order"),
    [(True, ["upload", "download", "run_cached"]), (False, ["upload", "run_cached", "download"])],
    ids=["cpu backend", "chip"],
)
@pytest.mark.engine("torch_xla")
def test_a_step_is_read_where_that_does_not_wait_for_the_next_one(monkeypatch, module, is_host, order):
    from sparkgap.engines.torch_xla import private

    calls = []

    def spy(name):
        owner = private.spmd if name == "download" else private.graphs
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls[-1].append(name) or function(*args))

    class Watched(module):
        def on_train_start(self):
            self.trainer.strategy._run.engine._is_host = is_host
            for name in order:
                spy(name)

        def on_before_batch_transfer(self, batch, dataloader_idx):
            calls.append([])
            return batch

    fit(Watched, log_every_n_steps=50, enable_progress_bar=True)
    assert calls[2:-1] == [order] * 9


def test_lists_grow_at_once_though_logging_waits():
    assert matches_cpu(Appending, log_every_n_steps=5, max_epochs=2).steps == (24, 0)


def test_a_step_that_is_logged_late_keeps_the_weight_of_its_own_batch():
    class Uneven(Net):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.log("loss", loss, on_epoch=True)
            return loss

        def train_dataloader(self):
            batches = [[0, 1], list(range(2, 20)), [20, 21], list(range(22, 40))] * 2
            return torch.utils.data.DataLoader(loader().dataset, batch_sampler=batches)

    assert matches_cpu(Uneven, log_every_n_steps=100, max_epochs=2).steps == (16, 0)


def test_the_next_batch_is_fetched_before_the_step_is_waited_for():
    downloads = []

    class Watched(Net):
        def on_train_batch_start(self, *_):
            self.before = Counts.now()["downloads"]

        def on_before_batch_transfer(self, batch, dataloader_idx):
            downloads.append(Counts.now()["downloads"] - getattr(self, "before", 0))
            return batch

    run = fit(Watched, enable_progress_bar=True, log_every_n_steps=5)
    # A step's values come with the next step. Those of the first step, and those for the logger, come at once.
    assert downloads[2:] == [0, 1, 1, 1, 0, 1, 1, 1, 1, 0]
    expected = fit(Watched, "cpu", enable_progress_bar=True, log_every_n_steps=5)
    assert_same(run.observed(), expected.observed(), 2e-5)
    assert_same(run.trainer.progress_bar_metrics, expected.trainer.progress_bar_metrics, 2e-5)


def test_hooks_see_the_values_of_the_step_that_just_ran():
    class Reading(Evaluated):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.log("loss", loss, on_epoch=True)
            return loss

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("own", float(batch_idx), on_epoch=True)
            if batch_idx % 3 == 2:
                self.seen.append(dict(self.trainer.callback_metrics))

        def on_validation_start(self):
            self.seen.append(dict(self.trainer.callback_metrics))

        def train_dataloader(self):
            return loader(extra_rows=3)

    matches_cpu(Reading, log_every_n_steps=50, val_check_interval=5, max_epochs=2, max_steps=21)


class Measured(Evaluated):
    """Notes, each time that a batch has been fetched, whether the step before has yet to feed its metric."""

    def __init__(self):
        super().__init__()
        self.accuracy = MulticlassAccuracy(4)
        self.both = MetricCollection([MulticlassAccuracy(4), MulticlassRecall(4)])
        self.states = {"train": vars(self.accuracy), "validate": vars(self.both["MulticlassAccuracy"])}
        self.lags = {"train": [], "validate": []}

    def training_step(self, batch, batch_idx):
        self.log("batch_accuracy", self.accuracy(self.net(batch[0]), batch[1]))
        self.log("accuracy", self.accuracy, on_epoch=True)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.both.update(self.net(batch[0]), batch[1])
        self.log_dict(self.both)
        self.log("val_loss", self.loss(batch), prog_bar=True)

    def val_dataloader(self):
        return loader(4, extra_rows=3)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        lags = self.lags[stage := self.trainer.state.stage]
        lags.append(len(lags) - self.states[stage]["_update_count"])
        return batch


@pytest.mark.parametrize("accumulated", [1, 3])
def test_metrics_wait_for_the_next_batch_in_training_and_in_evaluation(accumulated):
    run = matches_cpu(
        Measured, "require", log_every_n_steps=50, num_sanity_val_steps=0, accumulate_grad_batches=accumulated
    )
    assert run.module.lags == {"train": [0, 0] + [1] * 10, "validate": [0, 0, 1, 1, 1]}
    assert type(run.module.accuracy) is MulticlassAccuracy and "_sparkgap_catch_up" not in vars(run.module.accuracy)


@pytest.mark.parametrize(
    "use",
    [
        lambda metric: metric.tp.clone(),
        lambda metric: metric.compute(),
        lambda metric: metric.reset(),
        lambda metric: setattr(metric, "tp", torch.zeros(4, dtype=torch.int64)),
        lambda metric: copy.deepcopy(metric).update_count,
        lambda metric: pickle.loads(pickle.dumps(metric)).tp,
    ],
    ids=["state", "compute", "reset", "assignment", "copy", "pickle"],
)
def test_any_use_of_a_waiting_metric_sees_the_latest_step(use):
    class Using(Measured):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx % 4 == 2:
                self.seen.append(use(self.accuracy))

    matches_cpu(Using, "require", log_every_n_steps=50, limit_val_batches=0)


@pytest.mark.parametrize("on_step", [False, True])
def test_evaluation_logs_late_with_the_cpus_values_for_each_loader(on_step):
    class Several(Evaluated):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            loss = self.loss(batch)
            self.log_dict({"a": loss, "b": 2 * loss}, on_step=on_step, on_epoch=True)
            self.log("count", 3.0)
            self.log("largest", loss, reduce_fx="max")

        def on_validation_batch_end(self, outputs, batch, batch_idx, dataloader_idx):
            self.log("own", float(batch_idx), on_step=True)

        def on_validation_epoch_end(self):
            self.seen.append(dict(self.trainer.callback_metrics))

        def val_dataloader(self):
            return [loader(3, extra_rows=3), loader(4)]

    matches_cpu(Several, "require", val_check_interval=6)


def test_logged_scalars_are_one_result_of_the_program_and_keep_their_order_and_their_own_memory(monkeypatch):
    from sparkgap.replay.programs import Programs

    class Many(Net):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            moving = loss.detach().clone()
            for index in range(12):
                self.log(f"value_{index % 10}", moving.add_(1), on_epoch=index % 10 < 3, batch_size=batch_idx + 1)
            self.log_dict({"twice": 2 * loss, "half": loss / 2}, prog_bar=True)
            return loss

    slots, stock = set(), Programs.launch
    monkeypatch.setattr(Programs, "launch", lambda self, *args: slots.add(len(args[0].slots)) or stock(self, *args))
    run = matches_cpu(Many, "require", log_every_n_steps=5)
    assert slots == {2}
    assert {value.untyped_storage().nbytes() for value in run.trainer.callback_metrics.values()} == {4}
