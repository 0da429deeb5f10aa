"""Functions of `torchmetrics.functional` that no program can hold are called after it, on the host."""

import lightning as L
import pytest
import torch
from harness import Counts, Evaluated, assert_same, fit, loader, marked_line, matches_cpu
from replay.test_replay_function import Loop, on_xla  # noqa: F401
from torch.nn import functional as F
from torchmetrics import functional as metrics

from sparkgap.core import locations
from sparkgap.replay.capture import metric_functions
from sparkgap.replay.capture.dynamo.method import GuardedMethod

pytestmark = pytest.mark.xla
TASK = {"task": "multiclass", "num_classes": 4}


class Scored(Evaluated):
    def train_dataloader(self):
        return loader(5, extra_rows=4)

    def training_step(self, batch, batch_idx):
        scores = self.net(batch[0])
        return F.cross_entropy(scores, batch[1]) + self.score(scores, batch[1])

    def validation_step(self, batch, batch_idx):
        self.score(self.net(batch[0]), batch[1])

    def score(self, scores, labels):
        self.log("accuracy", 100 * metrics.accuracy(scores.argmax(1), labels, **TASK), on_epoch=True)
        self.log("f1", metrics.f1_score(scores, labels, average="macro", **TASK).item())
        self.log("auroc", metrics.auroc(scores[:, 0], labels % 2, task="binary"))
        self.log("r2", metrics.r2_score(scores[:, 0], labels.float()))
        return 0


class WithLosses(Scored):
    """The guess that all calls after the first failed one can be put off is wrong."""

    def score(self, scores, labels):
        first = metrics.mean_squared_error(scores[:, 0], labels.float())
        self.seen.append(metrics.confusion_matrix(scores, labels, **TASK))
        second = metrics.log_cosh_error(scores[:, 1], labels.float())
        self.log("selected", metrics.accuracy(scores, labels, ignore_index=0, **TASK))
        self.log("masked", metrics.recall(scores[labels > 0], labels[labels > 0], average="macro", **TASK))
        return first + second


@pytest.mark.parametrize("model", [Scored, WithLosses])
def test_replayed_whole_with_the_cpus_result(model):
    run = matches_cpu(model, "require")
    assert (run.steps, run.report.replayed_evaluation_steps, run.report.cpu_operators) == ((6, 0), 5, {})


def test_a_step_stays_one_program_and_one_download_and_is_read_twice(monkeypatch):
    attempts, stock, counts = [], GuardedMethod._attempt, Counts()
    monkeypatch.setattr(GuardedMethod, "_attempt", lambda *args: attempts.append(args[2]) or stock(*args))
    fit(Scored, "require", callbacks=lambda: [counts], limit_val_batches=0)
    assert counts.per_step("executions")[2:4] == counts.per_step("downloads")[2:4] == [1, 1]
    assert len(attempts) == 3  # The short last batch takes one.


def test_in_a_librarys_step(monkeypatch):
    monkeypatch.setattr(locations, "is_installed", lambda _: True)
    assert matches_cpu(Scored, "require", limit_val_batches=0, max_steps=2).steps == (2, 0)


@pytest.mark.parametrize(("limit", "steps"), [(15, (0, 1)), (16, (1, 0))])
def test_inputs_that_may_be_large_are_not_fetched(monkeypatch, limit, steps):
    class Selecting(Scored):
        def score(self, scores, labels):
            self.log("accuracy", metrics.accuracy(scores.argmax(1)[labels > 0], labels[labels > 0], **TASK))
            return 0

    monkeypatch.setattr(metric_functions, "MAX_ELEMENTS", limit)
    assert matches_cpu(Selecting, limit_val_batches=0, max_steps=1).steps == steps


def test_one_that_is_a_loss_keeps_its_gradient_in_pieces():
    class Correlating(Scored):
        def score(self, scores, labels):
            return scores.mean() - metrics.pearson_corrcoef(scores[:, 0], labels.float())  # here

    assert matches_cpu(Correlating, limit_val_batches=0, max_steps=2).steps == (0, 2)
    with pytest.raises(RuntimeError, match=f"{marked_line(Correlating)} computes with the result of a metric"):
        fit(Correlating, "require")


def test_a_bad_input_still_raises():
    class Mistaken(Scored):
        def score(self, scores, labels):
            self.log("accuracy", metrics.accuracy(scores[:, 0], labels, task="binary"))
            return 0

    with pytest.raises(RuntimeError, match="Detected the following values in `target`"):
        fit(Mistaken, limit_val_batches=0)


def test_a_fabric_step_returns_the_result_on_the_device(on_xla):  # noqa: F811
    class Scoring(Loop):
        def step(self, batch, index):
            self.optimizer.zero_grad()
            scores = self.model(batch[0])
            self.fabric.backward(F.cross_entropy(scores, batch[1]))
            result = metrics.f1_score(scores, batch[1], average="macro", **TASK)
            self.optimizer.step()
            return result

    expected, loop = Scoring(L.Fabric(accelerator="cpu")).run("step", 4), Scoring(on_xla())
    observed = loop.run("step", 4)
    assert_same(observed, expected, 1e-4)
    assert (loop.report.replayed_steps, loop.report.fallbacks) == (4, [])
    assert observed[0][0].device == torch.device(loop.fabric.device)
