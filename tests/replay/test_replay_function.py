"""`sparkgap.fabric.replay`, with Fabric and with plain PyTorch."""

from functools import partial

import lightning as L
import pytest
import torch
from harness import Counts, assert_same, loader, marked_line
from lightning.fabric.loggers import CSVLogger
from models import CNN
from plugins.test_fabric import on_xla  # noqa: F401
from torch.nn import functional as F
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy

from sparkgap.fabric import replay
from sparkgap.plugins.fabric.steps import FabricSteps
from sparkgap.replay.programs import Programs

pytestmark = pytest.mark.xla


class Loop:
    """The parts of a training loop, and as methods, ways to write its step."""

    def __init__(self, fabric, optimizer_class=torch.optim.AdamW):
        L.seed_everything(0, verbose=False)
        model = CNN().net
        optimizer = optimizer_class(model.parameters(), lr=0.003, eps=1e-3)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        self.fabric, self.seen = fabric, []
        self.model, self.optimizer = fabric.setup(model, optimizer)

    def run(self, name, batches):
        step = replay(getattr(self, name))
        data = self.fabric.setup_dataloaders(loader(batches))
        outputs = [step(batch, index=index) for index, batch in enumerate(data)]
        self.report = step.report()
        return outputs, self.seen, self.model.state_dict(), self.optimizer.state_dict()

    def loss(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def zero_first(self, batch, index):
        self.optimizer.zero_grad()
        loss = self.loss(batch)
        self.fabric.backward(loss)
        self.optimizer.step()
        self.schedule.step()
        return loss.detach()

    def zero_last(self, batch, index):
        loss = self.loss(batch)
        loss.backward()
        self.optimizer.step()
        self.model.zero_grad()
        self.seen.append(loss.detach() * 2)

    def accumulating_and_clipping(self, batch, index):
        loss = self.loss(batch)
        self.fabric.backward(loss / 3)
        if index % 3 == 2:
            norm = self.fabric.clip_gradients(self.model, self.optimizer, max_norm=0.5, error_if_nonfinite=False)
            self.optimizer.step()
            self.optimizer.zero_grad(set_to_none=False)
            return {"norm": norm, "loss": loss}

    def returning_the_norm(self, batch, index):
        self.optimizer.zero_grad()
        self.fabric.backward(self.loss(batch))
        norm = self.fabric.clip_gradients(self.model, self.optimizer, max_norm=0.5)
        self.optimizer.step()
        return norm

    def never_zeroing(self, batch, index):
        (self.loss(batch) / 20).backward()
        self.optimizer.step()

    def evaluating(self, batch, index):
        with torch.no_grad():
            return self.model(batch[0]).softmax(1)

    def switching_modes(self, batch, index):
        self.model.eval()
        with torch.no_grad(), self.fabric.autocast():
            scores = self.model(batch[0])
            self.seen.append([scores @ scores.T, self.model.training, self.model.module.training])
        self.model.train()
        return self.zero_first(batch, index)

    def scales_loss_back(self, batch, index):
        loss = self.loss(batch) / 4
        loss.backward()
        loss *= 4  # here
        self.optimizer.step()
        return loss

    def decays_before_update(self, batch, index):
        self.loss(batch).backward()
        self.model.module[1].weight.data.mul_(0.5)  # here
        self.optimizer.step()

    def decays_all(self, batch, index):
        self.loss(batch).backward()
        with torch.no_grad():
            torch._foreach_mul_(list(self.model.parameters()), 0.5)  # here
        self.optimizer.step()

    def asks_for_gradient(self, batch, index):
        self.zero_first(batch, index)
        return getattr(self.model.module[1].weight, "grad", None).norm()  # here

    def reads_after_update(self, batch, index):
        self.zero_first(batch, index)
        return self.model.module[1].weight.sum()  # here

    def reads_gradient(self, batch, index):
        self.zero_first(batch, index)
        return self.model.module[1].weight.grad.norm()  # here

    def sets_rate(self, batch, index):
        self.zero_first(batch, index)
        self.optimizer.param_groups[0]["lr"] = 0.001 * index  # here

    def drops_gradient(self, batch, index):  # here
        self.loss(batch).backward()
        self.model.module[1].weight.grad = None
        self.optimizer.step()

    def two_passes(self, batch, index):  # here
        self.optimizer.zero_grad()
        self.loss(batch).backward()
        self.loss(batch).square().backward()
        self.optimizer.step()


@pytest.mark.parametrize(
    "name",
    [
        *("zero_first", "zero_last", "accumulating_and_clipping", "returning_the_norm", "never_zeroing"),
        *("evaluating", "switching_modes"),
    ],
)
def test_replayed_with_the_cpus_result(on_xla, name):  # noqa: F811
    expected = Loop(L.Fabric(accelerator="cpu")).run(name, 30)
    loop = Loop(on_xla())
    assert_same(loop.run(name, 30), expected, 1e-4)
    assert (loop.report.replayed_steps + loop.report.replayed_evaluation_steps, loop.report.fallbacks) == (30, [])
    assert loop.fabric.strategy.report().replayed_steps == loop.report.replayed_steps


@pytest.mark.parametrize(
    "name",
    [
        *("reads_after_update", "reads_gradient", "asks_for_gradient", "sets_rate", "drops_gradient", "two_passes"),
        *("scales_loss_back", "decays_before_update", "decays_all"),
    ],
)
def test_in_pieces_with_the_cpus_result(on_xla, name):  # noqa: F811
    expected = Loop(L.Fabric(accelerator="cpu")).run(name, 4)
    loop = Loop(on_xla())
    assert_same(loop.run(name, 4), expected, 1e-4)
    assert marked_line(getattr(Loop, name)) in [fallback.location for fallback in loop.report.fallbacks]
    assert (loop.report.replayed_steps, loop.report.pieced_steps) == (0, 4)


@pytest.mark.parametrize(
    ("precision", "optimizer_class"),
    [("bf16-mixed", torch.optim.AdamW), ("bf16-true", torch.optim.AdamW), ("32-true", torch.optim.Adagrad)],
)
def test_precisions_and_other_optimizers(on_xla, precision, optimizer_class):  # noqa: F811
    expected = Loop(L.Fabric(accelerator="cpu", precision=precision), optimizer_class).run("zero_first", 3)
    loop = Loop(on_xla(precision=precision), optimizer_class)
    assert_same(loop.run("zero_first", 3), expected, 1e-4 if precision == "32-true" else 2e-2)
    assert (loop.report.replayed_steps, loop.report.fallbacks) == (3, [])


@pytest.mark.engine("jax", "torch_xla")
def test_autocast_within_a_whole_step(on_xla):  # noqa: F811
    _, expected, *_ = Loop(L.Fabric(accelerator="cpu", precision="bf16-mixed")).run("switching_modes", 1)
    loop = Loop(on_xla(precision="bf16-mixed"))
    assert_same(loop.run("switching_modes", 1)[1], expected, 2e-2)
    assert (loop.seen[0][0].dtype, loop.report.replayed_steps) == (torch.bfloat16, 1)


@pytest.mark.parametrize("name", ["zero_first", "zero_last"])
def test_a_step_is_one_program(on_xla, name):  # noqa: F811
    loop = Loop(on_xla())
    step, batch = replay(getattr(loop, name)), loop.fabric.to_device(next(iter(loader())))
    step(batch, 0)
    before = Counts.now()
    for _ in range(5):
        step(batch, 0)
    after = Counts.now()
    assert [after[name] - before[name] for name in ("compiles", "executions", "downloads")] == [0, 5, 0]


@pytest.mark.engine("jax", "torch_xla")
def test_logged_scalars_are_one_result_and_reach_the_logger_call_by_call(on_xla, monkeypatch):  # noqa: F811
    class Rows(CSVLogger):
        def log_metrics(self, metrics, step=None):
            self.rows.append((metrics, step))

    class Logging(Loop):
        def logging(self, batch, index):
            loss = self.zero_first(batch, index)
            self.fabric.log_dict({"a": loss, "b": 2 * loss}, step=index)
            self.fabric.log("a", 3 * loss)
            self.fabric.log("c", 4 * loss, step=index + 1)
            other.log("d", 5 * loss)

    def journey(make):
        loggers = [Rows("logs"), Rows("logs")]
        for logger in loggers:
            logger.rows = []
        other._loggers = loggers[1:]
        loop = Logging(make(loggers=loggers[0]))
        loop.run("logging", 5)
        return [logger.rows for logger in loggers], loop.report

    other, slots, launch = L.Fabric(accelerator="cpu"), [], Programs.launch
    monkeypatch.setattr(Programs, "launch", lambda *args: slots.append(len(args[1].slots)) or launch(*args))
    expected, _ = journey(partial(L.Fabric, accelerator="cpu"))
    rows, report = journey(on_xla)
    assert_same(rows, expected, 1e-4)
    assert ([len(each) for each in rows], report.replayed_steps) == ([15, 5], 5)
    assert slots == [3] * 5  # The loss, and a vector for each Fabric.


class Measuring(Loop):
    """Notes after each step how many steps have yet to feed the metric."""

    def __init__(self, fabric):
        super().__init__(fabric)
        self.accuracy, self.mean = fabric.to_device([MulticlassAccuracy(4), MeanMetric()])
        self.state, self.lags = vars(self.accuracy), []

    def run(self, name, batches):
        step, outputs = replay(getattr(self, name)), []
        for index, batch in enumerate(self.fabric.setup_dataloaders(loader(batches))):
            outputs.append(step(batch, index))
            self.lags.append(index + 1 - self.state["_update_count"])
            if index == 1:
                self.seen.append(self.accuracy.compute())
        self.report = step.report()
        self.fabric.strategy.teardown()
        assert self.state["_update_count"] == batches and type(self.accuracy) is MulticlassAccuracy
        return outputs, self.seen, self.accuracy.tp, self.mean.mean_value

    def feeding(self, batch, index):
        self.measured(batch, index)

    def measured(self, batch, index):
        accuracy = self.accuracy(self.model(batch[0]), batch[1])
        self.mean.update(self.zero_first(batch, index))
        return accuracy

    def keeping(self, batch, index):
        self.seen.append(self.measured(batch, index))

    def averaging(self, batch, index):
        self.mean.update(self.measured(batch, index))

    def logging(self, batch, index):
        self.feeding(batch, index)
        self.fabric.log("labels", batch[1].sum())


@pytest.mark.parametrize(
    ("name", "lag"), [("feeding", 1), ("measured", 0), ("keeping", 0), ("averaging", 0), ("logging", 0)]
)
@pytest.mark.engine("jax", "torch_xla")
def test_metrics_wait_for_the_next_batch_unless_the_step_needs_values(on_xla, name, lag):  # noqa: F811
    expected = Measuring(L.Fabric(accelerator="cpu")).run(name, 4)
    loop = Measuring(on_xla())
    assert_same(loop.run(name, 4), expected, 1e-4)
    assert (loop.lags, loop.report.replayed_steps, loop.report.fallbacks) == ([lag] * 4, 4, [])


@pytest.mark.engine("jax", "torch_xla")
@pytest.mark.parametrize(("clipping", "limit"), [("clip_grad_norm_", 1.0), ("clip_grad_value_", 0.02)])
def test_plain_pytorch(engine, clipping, limit):
    def journey(device):
        torch.manual_seed(0)
        model = CNN().net.to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)

        @replay
        def step(x, y):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            getattr(torch.nn.utils, clipping)(model.parameters(), limit)
            optimizer.step()
            return loss

        return step, ([step(x.to(device), y.to(device)).item() for x, y in loader(120)], model.state_dict())

    expected = journey("cpu")[1]
    step, actual = journey(engine.device())
    try:
        assert_same(actual, expected, 1e-4)
        assert step.report().fallbacks == []
        assert (step.report().replayed_steps, step.__name__) == (120, "step")
    finally:
        step._own_strategy.teardown()
    assert FabricSteps.latest(None) is None


def test_only_a_function_can_be_replayed():
    with pytest.raises(TypeError, match=r"got 3.*not replay\(step\(\)\)"):
        replay(3)


def test_a_traced_update_is_reported_once(on_xla, caplog):  # noqa: F811
    class Reading(torch.optim.Optimizer):
        def __init__(self, parameters, lr, eps):
            super().__init__(parameters, {"lr": lr})

        def step(self, closure=None):
            for parameter in self.param_groups[0]["params"]:
                parameter.data.sub_(parameter.grad, alpha=0.01 / (1 + parameter.grad.norm().item()))

    loop = Loop(on_xla(), Reading)
    loop.run("zero_first", 3)
    (note,) = loop.report.notes
    assert "makes a Reading" in note.reason and note.location.startswith(f"{__file__}:")
    assert sum("update is traced" in record.getMessage() for record in set(caplog.records)) == 1


@pytest.mark.filterwarnings("error:.*is traced")
@pytest.mark.parametrize("replayed", [True, False])
def test_clipping_spreads_a_nan_norm_as_on_the_cpu(on_xla, replayed):  # noqa: F811
    def journey(fabric):
        loop = Loop(fabric)

        def step(batch):
            fabric.backward(loop.loss(batch) + loop.model.module[1].bias[0] * torch.nan)
            return [fabric.clip_gradients(loop.model, loop.optimizer, max_norm=0.5, error_if_nonfinite=False)]

        norm = (replay(step) if replayed else step)(fabric.to_device(next(iter(loader()))))
        return norm, [parameter.grad for parameter in loop.model.parameters()]

    expected = journey(L.Fabric(accelerator="cpu"))
    assert all(grad.isnan().all() for grad in expected[1])
    assert_same(journey(on_xla()), expected)
