import copy
import os
import pickle

import lightning as L
import pytest
import torch
from harness import Counts, Evaluated, Net, assert_same, fit, in_new_process, loader, matches_cpu, trainer
from lightning.pytorch import plugins
from torch import nn

from sparkgap import SingleDeviceXLAStrategy, XLAAccelerator, XLACheckpointIO, XLAPrecision

pytestmark = pytest.mark.xla

both = pytest.mark.parametrize("replay", [True, False])


class Tied(Evaluated):
    def build(self):
        net = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4))
        net[2].weight = net[0].weight
        return net

    def on_validation_start(self):
        assert self.net[2].weight is self.net[0].weight


@both
def test_every_loop_gives_the_cpus_result_and_keeps_weights_tied(replay):
    def journey(mode):
        L.seed_everything(0)
        module = Tied()
        weight, results = module.net[0].weight, []
        for stage in ("validate", "fit", "test", "fit", "predict"):
            results.append(getattr(trainer(mode), stage)(module))
            assert module.net[2].weight is module.net[0].weight is weight and weight.is_cpu
        return results, module.state_dict(), weight.grad

    assert_same(journey(replay), journey("cpu"), 2e-5)


def test_parameters_that_share_their_data_stay_so():
    class Shared(Tied):
        def build(self):
            net = super().build()
            net[2].bias.data = net[0].bias.data
            return net

    net = matches_cpu(Shared).module.net
    assert net[2].bias.data_ptr() == net[0].bias.data_ptr()


def test_a_tie_that_the_device_cannot_keep_is_named():
    class Transposed(Net):
        def build(self):
            net = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 16))
            net[1].weight = nn.Parameter(net[0].weight.t())
            return net

    (warning,) = fit(Transposed, limit_train_batches=1).warnings
    assert "net.0.weight" in warning and "net.1.weight" in warning and "drift apart" in warning


@both
def test_the_optimizer_is_usable_on_the_cpu_afterwards(replay):
    def continued(mode):
        run = fit(Tied, mode)
        optimizer = run.trainer.optimizers[0]
        for batch in loader(2):
            optimizer.zero_grad()
            run.module.loss(batch).backward()
            optimizer.step()
        return run.observed()

    assert_same(continued(replay), continued("cpu"), 2e-5)


@both
@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_more_batches_compile_nothing_more(stage, replay):
    class Both(Evaluated):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(batch), on_step=True, on_epoch=True)

    def cost(batches):
        before = Counts.now()
        getattr(trainer(replay), stage)(Both(), loader(batches))
        return {name: count - before[name] for name, count in Counts.now().items()}

    cost(5)
    cost(7)
    short, long = cost(10), cost(60)
    assert short["compiles"] == long["compiles"] == 0
    assert 60 <= long["executions"] <= 6 * short["executions"]


@pytest.mark.parametrize("device", [0, "0", " xla:0 ", "xla", torch.device("xla", 0), None])
def test_ways_to_name_a_device(engine, device):
    assert trainer(strategy=SingleDeviceXLAStrategy(device)).strategy.root_device == engine.device()


@pytest.mark.parametrize("device", ["cpu", "cuda:0", torch.device("cpu"), "tpu0", -1, True, 1.0, 7])
def test_a_wrong_device_is_quoted(device):
    with pytest.raises(ValueError) as error:
        SingleDeviceXLAStrategy(device)
    assert f"device={device!r}" in str(error.value)


@pytest.mark.parametrize("replay", ["yes", "required", 1, None])
def test_a_wrong_replay_is_quoted(replay):
    with pytest.raises(ValueError, match=f"replay={replay!r}.*'require'"):
        SingleDeviceXLAStrategy(replay=replay)


def test_defaults():
    strategy = trainer().strategy
    assert (type(strategy.precision_plugin), strategy.precision_plugin.precision) == (XLAPrecision, "32-true")
    assert type(strategy.checkpoint_io) is XLACheckpointIO and strategy.checkpoint_io is strategy.checkpoint_io
    assert type(strategy.accelerator) is XLAAccelerator


@pytest.mark.parametrize(
    ("name", "make", "expected"),
    [
        ("precision_plugin", plugins.Precision, "XLAPrecision"),
        ("precision_plugin", plugins.HalfPrecision, "XLAPrecision"),
        ("checkpoint_io", plugins.TorchCheckpointIO, "XLACheckpointIO"),
        ("accelerator", L.pytorch.accelerators.CPUAccelerator, "XLAAccelerator"),
    ],
)
def test_a_foreign_plugin_is_a_type_error(name, make, expected):
    with pytest.raises(TypeError, match=expected):
        SingleDeviceXLAStrategy(**{name: make()})
    for strategy in (SingleDeviceXLAStrategy(), trainer().strategy):
        with pytest.raises(TypeError, match=expected):
            setattr(strategy, name, make())


def test_a_foreign_plugin_given_to_the_trainer_is_a_type_error():
    with pytest.raises(TypeError, match="XLAPrecision"):
        trainer(plugins=[plugins.HalfPrecision("bf16-true")])


def test_own_plugins_are_kept_however_they_are_given():
    precision, io = XLAPrecision("bf16-true"), XLACheckpointIO()
    for given in (
        trainer(plugins=[precision, io]),
        trainer(strategy=SingleDeviceXLAStrategy(checkpoint_io=io, precision_plugin=precision)),
    ):
        assert given.strategy.precision_plugin is precision and given.strategy.checkpoint_io is io


def test_two_precisions_are_refused():
    with pytest.raises(Exception, match=r"bf16-true.*bf16-mixed.*only one"):
        trainer(strategy=SingleDeviceXLAStrategy(precision_plugin=XLAPrecision("bf16-true")), precision="bf16-mixed")


def test_one_strategy_serves_one_trainer_after_another():
    strategy = SingleDeviceXLAStrategy()
    assert fit(Net, strategy=strategy, precision="bf16-true").module.dtype == torch.bfloat16
    assert_same(fit(Net, strategy=strategy).observed(), fit(Net, "cpu").observed(), 2e-5)
    assert strategy.report().replayed_steps == 24


def test_strategies_pickle_and_modules_copy_during_a_fit():
    class Copying(Net):
        def on_train_batch_end(self, *_):
            self.seen.append(copy.deepcopy(self.net).state_dict())

    run = matches_cpu(Copying, limit_train_batches=3)
    for strategy in (SingleDeviceXLAStrategy(replay="require"), fit(Net, "require").trainer.strategy):
        assert fit(Net, strategy=pickle.loads(pickle.dumps(strategy))).trainer.strategy.replay == "require"
    assert run.steps == (3, 0)


@pytest.mark.parametrize("own_value", [None, "0"])
def test_debug_analyses_and_restores_the_variable(engine, monkeypatch, capfd, own_value):
    class Unseen(Net):
        def build(self):
            return nn.Linear(16, 41 if own_value else 43)

        def on_train_start(self):
            assert os.environ.get("PT_XLA_DEBUG") == ("1" if engine.name == "torch_xla" else own_value)

    fit(Net, limit_train_batches=1)
    if own_value:
        monkeypatch.setenv("PT_XLA_DEBUG", own_value)
    fit(Unseen, strategy=SingleDeviceXLAStrategy(debug=True), limit_train_batches=2)
    assert "program(s) compiled" in capfd.readouterr().err
    assert os.environ.get("PT_XLA_DEBUG") == own_value


@pytest.mark.engine("torch_xla")
def test_debug_in_a_new_process_is_torch_xlas_own():
    output = in_new_process("""
        import harness, sparkgap
        harness.fit(harness.Net, strategy=sparkgap.SingleDeviceXLAStrategy(debug=True), limit_train_batches=2)
    """)
    assert "Compilation Analysis: Compilation Cause" in output.stderr


def test_a_backward_pass_on_the_cpu_may_come_first():
    in_new_process("""
        import torch
        torch.ones(1, requires_grad=True).sum().backward()
        import harness
        assert harness.matches_cpu(harness.Net, False).steps == (0, 12)
        assert harness.matches_cpu(harness.Net).steps == (12, 0)
    """)


def test_a_run_leaves_the_process_as_it_was():
    import warnings

    def state():
        settings = (torch.autograd.is_multithreading_enabled(), torch.is_grad_enabled(), torch.get_default_dtype())
        return dict(os.environ), settings, torch.random._seed_custom_device, len(warnings.filters)

    fit(Net, limit_train_batches=1)
    before = state()
    fit(Evaluated, precision="bf16-mixed", limit_train_batches=2)
    assert state() == before


def test_the_module_may_be_built_by_the_trainer():
    class Late(Net):
        def configure_model(self):
            self.net = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))

    assert matches_cpu(Late).steps == (12, 0)


def test_batch_transfer_hooks_run():
    class Hooked(Net):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return {"x": batch[0] + 1, "y": batch[1], "name": "rows"}

        def on_after_batch_transfer(self, batch, dataloader_idx):
            assert batch["x"].device == self.device
            return batch["x"] * 2, batch["y"]

    class Own(Hooked):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return {"x": -batch["x"].to(device), "y": batch["y"].to(device)}

    assert matches_cpu(Hooked).steps == matches_cpu(Own).steps == (12, 0)
