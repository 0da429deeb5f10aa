"""A project that calls `torch.compile` runs as it would without."""

import lightning as L
import pytest
import torch
from harness import Net, assert_same, device_fabric, fit, loader
from torch.nn import functional as F

pytestmark = pytest.mark.xla


@pytest.fixture(autouse=True)
def fresh_dynamo():
    yield
    torch.compiler.reset()


def squash(scores):
    return scores.tanh()


def clip(scores):
    scores = scores * 2
    return scores.sin() if scores.sum() < 100 else scores


class Sampling(Net):
    def __init__(self, last):
        super().__init__()
        self.last = last

    def forward(self, x):
        return self.last(self.net(x))

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen.append(self(batch[0]).detach())


def with_function(module, **options):
    module.last = torch.compile(module.last, **options)
    return module


def with_layers(module):
    module.net = torch.compile(module.net)
    return module


WAYS = {"a function": with_function, "a part": with_layers, "the whole": torch.compile}


def outcome(run):
    return list(run.module.parameters()), run.module.seen


@pytest.mark.parametrize(
    ("last", "replay", "steps"), [(squash, True, (3, 0)), (clip, True, (0, 3)), (clip, False, (0, 0))]
)
@pytest.mark.parametrize("way", WAYS)
def test_compiled_code_runs_in_steps_and_hooks(way, last, replay, steps):
    run = fit(lambda: WAYS[way](Sampling(last)), replay, max_steps=3)
    assert_same(outcome(run), outcome(fit(lambda: Sampling(last), "cpu", max_steps=3)), 2e-5)
    assert (run.report.replayed_steps, run.report.pieced_steps) == steps


def test_a_demand_for_a_full_graph_is_no_error():
    assert fit(lambda: with_function(Sampling(squash), fullgraph=True, mode="max-autotune"), max_steps=2).steps == (
        2,
        0,
    )


def test_torch_still_has_its_own_compiles():
    class Exporting(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.seen.append(
                torch.export.export(torch.nn.Tanh(), (torch.ones(2),), strict=True).module()(torch.ones(2))
            )

    assert_same(fit(Exporting, max_steps=1).module.seen, [torch.ones(2).tanh()])


@pytest.mark.parametrize("last", [squash, clip])
@pytest.mark.parametrize(
    "stance", [{"stance": "fail_on_recompile"}, {"stance": "eager_then_compile"}, {"force_backend": "eager"}]
)
def test_a_stance_is_not_meant_for_replay(stance, last):
    with torch.compiler.set_stance(**stance), torch._dynamo.config.patch(compiled_autograd=last is clip):
        report = fit(lambda: Sampling(last), max_steps=2).report
    assert (report.replayed_steps, report.pieced_steps) == ((2, 0) if last is squash else (0, 2))


def test_the_report_names_the_stance_that_ends_replay():
    with torch.compiler.set_stance("force_eager"):
        (cause,) = fit(Net, max_steps=2).report.fallbacks
    assert cause.reason == "runs with Dynamo switched off" and "force_eager" in cause.remedy


def test_the_compiler_is_back_after_a_run(monkeypatch):
    graphs = []
    monkeypatch.setattr(
        torch._TorchCompileInductorWrapper, "__call__", lambda _, graph, *__, **___: graphs.append(graph) or graph
    )
    module = fit(lambda: with_function(Sampling(squash)), max_steps=1).module
    assert not graphs
    module(torch.ones(1, 16))
    assert len(graphs) == 1


def test_fabric_takes_a_compiled_module():
    def train(fabric, prepare):
        L.seed_everything(0, verbose=False)
        module = prepare(Net().net)
        module, optimizer = fabric.setup(module, torch.optim.SGD(module.parameters(), lr=0.1))
        for x, y in fabric.setup_dataloaders(loader(3)):
            fabric.backward(F.cross_entropy(module(x), y))
            optimizer.step()
        return [each.detach().cpu() for each in module.parameters()]

    with device_fabric() as fabric:
        found = train(fabric, torch.compile)
        assert fabric.strategy.report().pieced_steps == 3
    assert_same(found, train(L.Fabric(accelerator="cpu"), lambda module: module), 2e-5)
