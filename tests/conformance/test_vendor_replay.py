"""Replay through the vendors' compilers, and the arguments of their strategies. `job_replayed.py` has several ranks."""

import pytest
import torch
from harness import Counts, Net, assert_same, fit, trainer
from lightning.pytorch.profilers import PyTorchProfiler
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from models import CNN, GAN, LSTM, Stacked, Transformer
from torch import nn

import sparkgap

pytestmark = pytest.mark.eager
both = pytest.mark.stand_in("hpu", "torch_tpu")


@pytest.fixture
def on_device(backend):
    torch.set_float32_matmul_precision("highest")
    return lambda replay="require", **options: {
        "strategy": backend.strategy(sparkgap, replay=replay, **options),
        "devices": 1,
    }


@pytest.mark.parametrize("model", [CNN, Transformer, LSTM, GAN])
def test_replay_has_the_cpus_result(model, on_device, request):
    flags = {"limit_train_batches": 6} | ({} if model is GAN else {"gradient_clip_val": 0.5})
    run = fit(model, **flags, **on_device(True))
    assert_same(run.observed(), fit(model, "cpu", **flags).observed(), 1e-3 if request.config.option.hardware else 5e-5)
    assert (run.report.replayed_steps, run.report.pieced_steps) == ((0, 6) if model is GAN else (6, 0))


@both
def test_a_step_is_one_launch_however_large_the_model_and_whatever_its_schedule(backend, on_device):
    from stand_in import events

    def per_step(layers):
        class Deep(Stacked):
            def build(self):
                pairs = ((nn.Linear(16, 16), nn.BatchNorm1d(16)) for _ in range(layers))
                return nn.Sequential(*(layer for pair in pairs for layer in pair), nn.Linear(16, 4))

        counts = Counts()
        run = fit(Deep, callbacks=lambda: [counts], gradient_clip_val=1, limit_val_batches=0, **on_device())
        assert run.report.engine == getattr(sparkgap, backend.accelerator).backend.compiler
        return [set(counts.per_step(name)[1:]) for name in ("executions", "compiles", "operators")]

    earlier, small, large = len(events), per_step(1), per_step(12)
    assert small == large and small[:2] == [{1}, {0}] and max(small[2]) <= 10
    assert "compile dynamic" not in events[earlier:]


@both
def test_a_graph_that_the_compiler_refuses_still_trains(on_device, monkeypatch):
    import stand_in

    def refuse(*_):
        raise NotImplementedError("no lowering for this")

    monkeypatch.setattr(stand_in.loaded.compiler, "lower", refuse)
    run = fit(Net, **on_device(True))
    assert_same(run.observed(), fit(Net, "cpu").observed(), 2e-5)
    assert run.report.replayed_steps == 0 and "no lowering for this" in str(run.report)
    with pytest.raises(RuntimeError, match=r"replay='require'.*no lowering for this"):
        fit(Net, **on_device())


@both
def test_a_result_of_another_shape_than_promised_is_not_used(on_device, monkeypatch):
    import stand_in

    def lower(graph, _):
        return lambda *inputs: [result[None] for result in graph(*inputs)]

    monkeypatch.setattr(stand_in.loaded.compiler, "lower", lower)
    with pytest.raises(RuntimeError, match=r"returned a tensor of shape \[1.*Pass replay=False"):
        fit(Net, **on_device())


def test_replay_is_off_unless_asked_for(backend):
    with pytest.raises(RuntimeError, match=r"keeps no report\. Pass it replay=True"):
        backend.strategy(sparkgap).report()


def test_what_replay_under_ddp_cannot_honour_is_refused(backend):
    ddp = getattr(sparkgap, backend.ddp)
    with pytest.raises(ValueError, match="init_sync=False cannot be used with replay"):
        ddp(replay=True, init_sync=False)
    with pytest.raises(ValueError, match="bucket_cap_mb='25' is not valid"):
        ddp(replay=True, bucket_cap_mb="25")


def test_fsdp_says_that_it_does_not_replay(backend):
    fsdp = getattr(sparkgap, backend.fsdp)
    with pytest.warns(UserWarning, match="replay=True has no effect"):
        strategy = fsdp(replay=True)
    with pytest.raises(RuntimeError, match=r"keeps no report\. Use a profiler"):
        strategy.report()
    with pytest.raises(MisconfigurationException, match=r"replay='require', but .* cannot replay"):
        fsdp(replay="require")


@pytest.mark.parametrize("value", ["Block", {"Block"}, nn.Tanh(), 3])
def test_a_bad_policy_is_quoted(backend, value):
    with pytest.raises(TypeError, match=r"is not valid\. Pass a set of module classes") as caught:
        getattr(sparkgap, backend.fsdp)(auto_wrap_policy=value)
    assert f"auto_wrap_policy={value!r}" in str(caught.value)


@both
@pytest.mark.parametrize("replay", [False, "require"])
@pytest.mark.parametrize("is_flag", [True, False])
def test_the_profiler_traces_the_device(backend, on_device, tmp_path, replay, is_flag):
    from stand_in import events

    folder = tmp_path / ("root" if is_flag else "traces")
    earlier, profiler = len(events), "pytorch" if is_flag else PyTorchProfiler(folder)
    run = fit(Net, profiler=profiler, logger=False, default_root_dir=tmp_path / "root", **on_device(replay))
    expected = "trace" if backend.name == "hpu" else f'trace run_dir:{folder},worker_rank:"0"'
    assert {event for event in events[earlier:] if event.startswith("trace")} == {expected}
    assert list(folder.glob("*.pt.trace.json")) and (not replay or run.steps == (12, 0))


@pytest.mark.stand_in("torch_tpu")
def test_a_folder_that_the_vendor_would_cut_short_is_refused(on_device):
    with pytest.raises(ValueError, match="'a,b', which has a comma"):
        trainer(profiler=PyTorchProfiler("a,b"), **on_device())
