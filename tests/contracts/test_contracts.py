"""The behaviour of the private names that sparkgap relies on. After an upgrade, these say which one moved."""

import inspect
import os
import signal
import threading
from collections import OrderedDict, defaultdict
from functools import partial

import lightning as L
import pytest
import torch
from harness import Counts, Net, assert_same, fit, in_new_process, trainer
from torch import nn

from sparkgap.core import torch_private
from sparkgap.plugins.private import closures, launchers, loaders, logged, loops
from sparkgap.replay.capture.dynamo import reasons, settings
from sparkgap.replay.capture.dynamo.method import MISS, GuardedMethod
from sparkgap.replay.capture.policy import Policy
from sparkgap.report.record import Unreplayable


class TestTorch:
    def test_storage_id_and_holders_see_views(self):
        tensor = torch.zeros(4)
        holders, view = torch_private.storage_holders(tensor), tensor[1:]
        assert torch_private.storage_id(view) == torch_private.storage_id(tensor)
        assert torch_private.storage_id(tensor.clone()) != torch_private.storage_id(tensor)
        assert torch_private.storage_holders(tensor) == holders + 1

    def test_tensor_holders_sees_a_grad(self):
        parameter, grad = nn.Parameter(torch.zeros(2)), torch.zeros(2)
        before = torch_private.tensor_holders(grad)
        parameter.grad = grad
        assert torch_private.tensor_holders(grad) == before + 1

    def test_swap_contents_keeps_attributes_and_hooks(self):
        parameter = nn.Parameter(torch.zeros(2))
        parameter.tag = "kept"
        parameter.register_hook(torch.neg)
        torch_private.swap_contents(parameter, torch.ones(3, requires_grad=True))
        parameter.sum().backward()
        assert (parameter.tag, parameter.grad.tolist()) == ("kept", [-1, -1, -1])
        assert torch_private.gradient_hook(parameter) is torch.neg

    def test_a_swap_is_reported_only_within_the_block(self):
        one, other, seen = torch.zeros(()), torch.ones(()), []
        with torch_private.on_swap(lambda first, _: seen.append(first.item())):
            torch.utils.swap_tensors(one, other)
            torch_private.swap_contents(one, other)
        torch.utils.swap_tensors(one, other)
        assert seen == [1, 0]

    @pytest.mark.parametrize("kind", [dict, OrderedDict, partial(defaultdict, int)])
    def test_a_dictionarys_version_follows_each_change_and_no_read(self, kind):
        table = kind({"a": [], "b": []})
        versions = [torch_private.dict_version(table), torch_private.dict_version(other := table.copy())]
        assert table == other and torch_private.dict_version(table) == versions[0]
        for change in (lambda: table.update(a=[]), lambda: table.setdefault("c"), table.popitem, table.clear):
            change()
            versions.append(torch_private.dict_version(table))
        assert len(set(versions)) == 6

    def test_step_extension_sees_hooks_but_not_schedulers(self):
        optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))])
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        assert torch_private.step_extension(optimizer) is None
        with optimizer.register_step_pre_hook(print):
            assert torch_private.step_extension(optimizer) is print

    @pytest.mark.filterwarnings("error")
    def test_note_step_satisfies_a_scheduler(self):
        optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))])
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        torch_private.note_step(optimizer)
        schedule.step()
        assert schedule.last_epoch == 1

    def test_clipping_by_norm_calls_two_halves_that_keep_their_public_names(self):
        weight, calls = torch.zeros(1, requires_grad=True), []
        weight.grad = torch.ones(1)
        with torch_private.replacing_halves_of_clipping(
            lambda *args: calls.append(args) or 7, lambda *args: calls.append(args)
        ):
            assert torch.nn.utils.clip_grad_norm_(weight, 0.5, 3) == 7
            torch.nn.utils.clip_grads_with_norm_(weight, 0.5, torch.nn.utils.get_total_norm([weight.grad]))
        assert calls == [([weight.grad], 3, False, None), ([weight], 0.5, 7, None)]
        assert weight.grad.item() == pytest.approx(0.5, abs=1e-5)

    def test_manual_seed_is_reported_only_within_the_block(self):
        seeds = []
        with torch_private.on_manual_seed(seeds.append):
            torch.manual_seed(5)
        torch.manual_seed(6)
        assert seeds == [5]


class Scaler:
    def __init__(self):
        self.factor, self.called = "2", False

    def step(self, x):
        self.called = True
        return x * int(self.factor)

    def read(self, x):
        return x.item()


class TestDynamo:
    def test_run_never_compiles_and_a_miss_has_no_effect(self):
        owner, x = Scaler(), torch.ones(1)
        method = GuardedMethod(lambda graph, inputs: graph.forward, Policy(), ["x"])
        assert method.run(owner, "step", (x,), {}) is MISS and not owner.called
        assert method.compile_and_run(owner, "step", (x,), {}) == 2
        assert method.run(owner, "step", (x,), {}) == 2 and owner.called
        owner.factor, owner.called = "3", False
        assert method.run(owner, "step", (x,), {}) is MISS and not owner.called
        method.compile_and_run(owner, "step", (x,), {})
        assert method.last_change()[0] == "self.factor"

    def test_dynamo_has_our_settings(self):
        absent = {name for name in settings._CONFIG if not hasattr(torch._dynamo.config, name)}
        newer = {"enable_dynamo_decompositions", "side_effect_replay_policy", "invalidate_compile_context_weakrefs"}
        assert absent <= (newer if torch.__version__ < "2.13" else set())

    def test_a_capture_imports_no_other_compiler(self):
        in_new_process("""
            import sys, torch
            from sparkgap.replay.capture.dynamo.method import GuardedMethod
            from sparkgap.replay.capture.policy import Policy

            before = set(sys.modules)
            method = GuardedMethod(lambda graph, inputs: graph.forward, Policy(), ["x"])
            assert method.compile_and_run(torch.nn.Linear(2, 3), "forward", (torch.ones(2),), {}).shape == (3,)
            heavy = {"torch._functorch.aot_autograd", "torch.export._trace", "torch._dynamo.debug_utils"}
            assert not heavy & (set(sys.modules) - before)
        """)

    @pytest.mark.skipif(torch.__version__ < "2.13", reason="Older versions have another guard, which stays.")
    def test_dynamo_guards_no_mark_of_a_dynamic_size(self):
        owner, x = Scaler(), torch.ones(3)
        method = GuardedMethod(lambda graph, inputs: graph.forward, Policy(), ["x"])
        method.compile_and_run(owner, "step", (x,), {})
        torch._dynamo.mark_dynamic(x, 0)
        assert method.run(owner, "step", (x,), {}) is not MISS

    @pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
    @pytest.mark.parametrize("change", ["registered", "written", "replaced"])
    @pytest.mark.parametrize("has_hook", [False, True])
    def test_dynamo_notices_each_new_hook(self, kind, change, has_hook):
        net, x, donor = nn.Sequential(nn.Tanh(), nn.Tanh()), torch.ones(1), nn.Tanh()
        if has_hook:
            net[1].register_forward_hook(lambda *_: None)
        method = GuardedMethod(lambda graph, inputs: graph.forward, Policy(), ["x"])
        method.compile_and_run(net, "forward", (x,), {})
        assert method.run(net, "forward", (x,), {}) is not MISS
        getattr(net[1] if change == "registered" else donor, f"register_{kind}_hook")(lambda *_: None)
        name = f"_{kind.removeprefix('full_')}_hooks"
        if change == "written":
            getattr(net[1], name).update(getattr(donor, name))
        elif change == "replaced":
            setattr(net[1], name, getattr(net[1], name) | getattr(donor, name))
        assert method.run(net, "forward", (x,), {}) is MISS

    @pytest.mark.parametrize("change", ["base", "between", "bases", "the first's class", "the last's class"])
    def test_modules_of_one_class_notice_what_changes_behind_super(self, change):
        def halving(_, x):
            return x / 2

        class Base(nn.Module):
            def forward(self, x):
                return x + 1

        class Between(Base):
            pass

        class Layer(Between):
            def forward(self, x):
                return super().forward(x) * 3

        net, x, other = nn.Sequential(Layer(), Layer(), Layer()), torch.ones(1), type("Other", (Base,), {})
        other.forward = halving
        method = GuardedMethod(lambda graph, inputs: graph.forward, Policy(), ["x"])
        method.compile_and_run(net, "forward", (x,), {})
        assert method.run(net, "forward", (x,), {}) == 66
        if change in ("base", "between"):
            (Base if change == "base" else Between).forward = halving
        elif change == "bases":
            Layer.__bases__ = (other,)
        else:
            net[0 if "first" in change else 2].__class__ = type("Mixed", (Layer, other), {})
        assert method.run(net, "forward", (x,), {}) is MISS

    def test_a_new_hook_is_named_as_the_cause_of_a_compile(self):
        net, x = nn.Sequential(OrderedDict(head=nn.Tanh())), torch.ones(1)
        method = GuardedMethod(lambda graph, inputs: graph.forward, Policy(), ["x"])
        method.compile_and_run(net, "forward", (x,), {})
        net.head.register_forward_hook(lambda module, inputs, output: 0 * output)
        assert method.compile_and_run(net, "forward", (x,), {}) == 0
        expected = "the hooks of self.head" if torch.__version__ >= "2.11" else "self.head._forward_hooks"
        assert method.last_change()[0] == reasons.guarded_name(method._failed_guard) == expected

    def test_a_break_has_a_line_and_a_reason(self):
        method = GuardedMethod(lambda graph, inputs: graph.forward, Policy(), ["x"])
        with pytest.raises(Unreplayable, match="reads a tensor") as error:
            method.compile_and_run(Scaler(), "read", (torch.ones(1, dtype=torch.int64),), {})
        assert error.value.location == f"{__file__}:{inspect.getsourcelines(Scaler.read)[1] + 1}"

    def test_a_with_block_that_stops_dynamo_is_named(self):
        class Locking(nn.Module):
            lock = threading.Lock()

            def forward(self, x):
                with self.lock:
                    return x + 1

        method = GuardedMethod(lambda graph, inputs: graph.forward, Policy(), ["x"])
        with pytest.raises(Unreplayable, match="has a `with` block on a lock"):
            method.compile_and_run(Locking(), "forward", (torch.ones(1),), {})


class TestLightning:
    @pytest.mark.parametrize(
        "options",
        [{}, {"on_epoch": True}, {"sync_dist": True}, {"on_step": False, "on_epoch": True, "reduce_fx": "max"}],
    )
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_log_again_equals_log(self, options, dtype):
        class Logging(Net):
            shortcut = False

            def on_train_batch_end(self, outputs, batch, batch_idx):
                value, hook = outputs["loss"].to(dtype), "on_train_batch_end"
                if self.shortcut and batch_idx:
                    assert logged.log_again(self.trainer, hook)("twin", value, batch_idx + 1)
                else:
                    self.log("twin", value, batch_size=batch_idx + 1, **options)
                state = vars(self.trainer._results[f"{hook}.twin"]).items()
                self.seen.append({name: each for name, each in state if isinstance(each, torch.Tensor | int | None)})

        assert_same(
            fit(type("Short", (Logging,), {"shortcut": True}), "cpu").observed(), fit(Logging, "cpu").observed()
        )

    def test_a_finished_step_is_not_divided_again(self):
        fitter, loss = trainer("cpu"), torch.tensor(6.0)
        with closures.accepting_finished_steps(fitter):
            make = fitter.fit_loop.epoch_loop.automatic_optimization.output_result_cls.from_training_step_output
            finished = make(closures.FinishedStep(loss, {"loss": None, "extra": 1}), 3)
            assert (finished.asdict(), make(loss, 3).loss) == ({"loss": loss, "extra": 1}, 2)

    def test_the_loop_state_that_replay_reads(self):
        class Probe(Net):
            def optimizer_step(self, epoch, batch_idx, optimizer, closure):
                assert closures.Stoppable(self.trainer, closure).is_plain
                optimizer.step(closure)

            def on_after_backward(self):
                self.seen.append(loops.is_accumulating(self.trainer))
                assert not closures.skips_backward(self.trainer)
                assert loaders.transfer_hook_owner(self.trainer) is self

        seen = fit(Probe, "cpu", accumulate_grad_batches=2, limit_train_batches=3).module.seen
        assert seen == [True, False, False]

    def test_a_stopped_closure_is_counted_like_a_whole_one_and_can_run_again(self):
        class Stopping(Net):
            def optimizer_step(self, epoch, batch_idx, optimizer, closure):
                self.closure = closures.Stoppable(self.trainer, closure)
                self.closure.run()
                self.seen.append(self.net[0].bias.grad is None)
                closure()
                self.seen.append(self.net[0].bias.grad is None)

            def training_step(self, batch, batch_idx):
                if not self.closure.has_stopped:
                    self.closure.stop_after_step()
                return self.loss(batch)

        run = fit(Stopping, "cpu", limit_train_batches=1)
        progress = run.trainer.fit_loop.state_dict()["epoch_loop.automatic_optimization.optim_progress"]
        assert run.module.seen == [True, False]
        assert progress["optimizer"]["zero_grad"]["total"] == {"ready": 2, "started": 2, "completed": 2}

    def test_sigterm_is_only_noted_until_it_is_acted_on(self):
        fitter, noted = trainer("cpu"), []
        with loops.noting_sigterm(fitter, lambda: noted.append(fitter.received_sigterm)):
            fitter._signal_connector.register_signal_handlers()
            signal.raise_signal(signal.SIGTERM)
            fitter._signal_connector.teardown()
        assert noted == [False] and not fitter.received_sigterm
        loops.act_on_sigterm(fitter)
        assert fitter.received_sigterm

    @pytest.mark.parametrize("front_end", [L.Trainer, L.Fabric])
    def test_the_launcher_starts_ranks_through_our_function(self, monkeypatch, front_end):
        monkeypatch.setattr(os, "environ", dict(os.environ))
        launcher, calls = front_end(accelerator="cpu", devices=3, strategy="ddp").strategy.launcher, []
        start = lambda command, env, cwd: calls.append(env["LOCAL_RANK"])  # noqa: E731
        launchers.intercept_launch(launcher, lambda: calls.append("before"), start)
        launcher._call_children_scripts()
        assert calls == ["before", "1", "2"]


@pytest.mark.xla
@pytest.mark.engine("torch_xla")
class TestTorchXLA:
    @pytest.fixture
    def runtime(self):
        from sparkgap.backends.xla import XLABackend

        runtime = XLABackend().start(0)
        with runtime.activated():
            yield runtime

    def test_zeros_and_ones_stay_inputs(self, runtime):
        def count(tensors):
            tensors[0].add_(tensors[1])
            return []

        total, one = runtime.upload([torch.tensor(0.0), torch.tensor(1.0)])
        program = runtime.compile(count, [total, one])
        for _ in range(3):
            program([total, one])
        assert (total.item(), one.item()) == (3, 1)

    def test_compiling_runs_nothing_and_running_compiles_nothing(self, runtime):
        inputs = runtime.upload([torch.ones(53)])
        start = Counts.now()
        program = runtime.compile(lambda tensors: [tensors[0] * 3], inputs)
        compiled = Counts.now()
        (result,) = program(inputs)
        assert (compiled["compiles"] - start["compiles"], compiled["executions"] - start["executions"]) == (1, 0)
        assert result.cpu().tolist() == [3] * 53 and Counts.now()["compiles"] == compiled["compiles"]

    def test_views_follow_a_fill_and_are_free_until_read(self, runtime):
        flat, new = runtime.upload([torch.zeros(5), torch.arange(5.0)])
        views = runtime.split(flat, [torch.Size([1]), torch.Size([2, 2])])
        before = Counts.now()["executions"]
        runtime.fill(flat, new)
        runtime.flush()
        assert Counts.now()["executions"] == before
        row = views[1][1]
        runtime.flush()
        assert (views[0].tolist(), row.tolist()) == ([0], [3, 4])

    def test_any_operation_makes_the_runtime_unclean(self, runtime):
        (tensor,) = runtime.upload([torch.ones(3)])
        for operation in (lambda: tensor + 1, lambda: tensor.add_(1), tensor.zero_, tensor.normal_):
            runtime.flush()
            assert runtime.is_clean()
            operation()
            assert not runtime.is_clean()

    def test_a_rehearsal_sees_mutation_and_host_reads(self, runtime):
        from sparkgap.engines.base import HostRoundTrip

        inputs = runtime.upload([torch.ones(2), torch.ones(2)])
        assert runtime.rehearse(lambda tensors: [tensors[1].add_(1), None], inputs) == ([True, False], [1])
        with pytest.raises(HostRoundTrip):
            runtime.rehearse(lambda tensors: [tensors[0] * tensors[1].sum().item()], inputs)
        assert inputs[1].tolist() == [1, 1]


@pytest.mark.xla
@pytest.mark.engine("torch_xla")
def test_a_fingerprint_depends_on_the_wiring_and_on_nothing_else():
    from sparkgap.backends.xla import XLABackend
    from sparkgap.engines.torch_xla import keys, private

    def key(chosen):
        pair = runtime.upload([torch.randn(3), torch.randn(3)])
        outputs = [pair[0] + pair[1], pair[chosen].sin()]
        with keys.keyed(outputs):
            return private.graphs.compile_graph(outputs, [])

    runtime = XLABackend().start(0)
    assert key(0) == key(0) != key(1)
