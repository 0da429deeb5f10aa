"""What the patches in docs/architecture.md assume of Lightning and Dynamo, tried on the CPU."""

import ast
import re
from functools import cache, partial
from pathlib import Path

import lightning as L
import pytest
import torch
from harness import Evaluated, Net, fit, trainer
from lightning.pytorch.profilers import PassThroughProfiler

from sparkgap.plugins.private import closures, connectors, logged, loops
from sparkgap.replay.capture.calls import take_calls
from sparkgap.replay.capture.dynamo.method import GuardedMethod
from sparkgap.replay.capture.policy import Policy
from sparkgap.report.record import Unreplayable

ROOT = Path(__file__).parents[2]


def test_the_table_of_patches_names_tests_that_exist():
    table = (ROOT / "docs" / "architecture.md").read_text().partition("## Patches")[2].partition("\n## ")[0]
    rows = [line for line in table.splitlines() if line.startswith("| ")][1:]
    trees = [ast.parse(path.read_text()) for path in (ROOT / "tests").rglob("test_*.py")]
    known = {node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    named = [set(re.findall(r"`(test_\w+)`", row)) for row in rows]
    assert named and all(named) and set().union(*named) <= known


@pytest.mark.parametrize(("front_end", "package"), [(L.Trainer, "lightning.pytorch"), (L.Fabric, "lightning.fabric")])
def test_the_connector_takes_changed_flags_and_asks_for_the_precision(front_end, package, monkeypatch):
    made = front_end(accelerator="cpu")
    connector = type(getattr(made, "_accelerator_connector", None) or made._connector)
    connectors.watch()
    monkeypatch.setattr(connector, "_sparkgap_changes", [])
    strategy, seen = made.strategy, []
    plugin = type(getattr(strategy, "precision_plugin", None) or strategy.precision)()
    strategy = type(strategy)()
    strategy._precision_for = lambda *given: seen.append(given) or plugin
    connectors.translate(package, lambda flags: seen.append(flags["devices"]) or flags.update(strategy=strategy))
    assert front_end(accelerator="cpu", devices=1, precision="bf16-true").strategy is strategy
    assert seen == [1, ("bf16-true", None)] and plugin in vars(strategy).values()


def test_the_profiler_hears_of_each_fetch_and_of_nothing_else_by_that_name():
    class Listening(PassThroughProfiler):
        def start(self, action_name):
            if action_name.endswith("_next"):
                heard.append(action_name.rpartition(".")[2])

    heard, flags = [], {"limit_train_batches": 2, "limit_val_batches": 1, "num_sanity_val_steps": 0}
    run = fit(Evaluated, "cpu", profiler=Listening(), **flags)
    run.trainer.limit_predict_batches = 1
    run.trainer.predict(run.module)
    assert heard == ["train_dataloader_next"] * 2 + ["val_next", "predict_next"]


@pytest.mark.parametrize("has_index", [True, False])
def test_a_step_gets_the_arguments_that_it_takes(has_index):
    class Noting(Net):
        def with_index(self, batch, batch_idx):
            self.seen.append(batch_idx)

        training_step = with_index if has_index else lambda self, _: self.seen.append(None)

    fitter, module = trainer("cpu", limit_train_batches=2), Noting()
    with closures.reading_signature_once(fitter):
        fitter.fit(module)
    assert module.seen == ([0, 1] if has_index else [None, None])


def test_a_batch_ends_after_its_hooks_and_knows_what_comes_next():
    class Noting(Evaluated):
        def on_train_batch_end(self, *_):
            self.seen.append("hook")

    fitter, module = trainer("cpu", limit_train_batches=3, val_check_interval=2), Noting()
    with loops.stopping_between_steps(fitter, lambda next_is_batch: module.seen.append(next_is_batch())):
        fitter.fit(module)
    assert module.seen == ["hook", True, "hook", False, "hook", False]


def test_the_loops_evaluate_without_inference_mode():
    class Noting(Evaluated):
        def loss(self, batch):
            self.seen.append((torch.is_inference_mode_enabled(), torch.is_grad_enabled()))
            return 0.0

    fitter, module = trainer("cpu", limit_test_batches=1), Noting()
    with loops.without_inference_mode(fitter):
        fitter.test(module)
    fitter.test(module)
    assert module.seen == [(False, False), (True, False)]


def test_every_reader_of_logged_values_passes_the_wrapper():
    def note(label, stock, *args):
        calls.append(label)
        return stock(*args)

    class Reading(Net):
        def on_train_batch_end(self, *_):
            for name in ("callback_metrics", "logged_metrics", "progress_bar_metrics"):
                calls.clear()
                getattr(self.trainer, name)
                self.seen.append("read" in calls)

    calls, fitter, module = [], trainer("cpu", limit_train_batches=1), Reading()
    with logged.Values(fitter).wrapping(partial(note, "read"), partial(note, "end")):
        fitter.fit(module)
    assert module.seen == [True] * 3 and calls.count("end") == 1 and calls[-1] == "read"


class Steps:
    def __init__(self):
        self.names, self.optimizer = [], torch.optim.Adam([torch.zeros(1)])

    def appending(self, x, name):
        self.names.append(name)
        return x + 1, [name]

    def scheduling(self, x):
        self.optimizer.param_groups[0]["lr"] = 0.5
        return x + 1


def method():
    return GuardedMethod(lambda graph, inputs: graph.forward, Policy(), ["x", "name"])


def test_dynamo_puts_off_an_append_and_guards_no_string_that_passes_through():
    owner, guarded, x = Steps(), method(), torch.ones(1)
    guarded.compile_and_run(owner, "appending", (x, "first"), {})
    calls = take_calls()
    assert guarded.run(owner, "appending", (x, "second"), {}) == (2, ["second"])
    assert owner.names == [] and [call.args for call in (*calls, *take_calls())] == [("first",), ("second",)]


def test_dynamo_leaves_an_optimizers_settings_alone():
    owner = Steps()
    method().compile_and_run(owner, "scheduling", (torch.ones(1),), {})
    assert (owner.optimizer.param_groups[0]["lr"], owner.optimizer.param_groups[0]["capturable"]) == (0.5, False)


def test_dynamo_does_not_bypass_the_users_cache():
    class Caching:
        factor = staticmethod(cache(lambda: 2))

        def step(self, x):
            return x * self.factor()

    with pytest.raises(Unreplayable, match="whose cache Dynamo would bypass"):
        method().compile_and_run(Caching(), "step", (torch.ones(1),), {})
