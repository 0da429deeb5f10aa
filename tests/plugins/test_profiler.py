import copy
import gzip
import json
from collections import Counter

import lightning as L
import pytest
import torch
from harness import Counts, Evaluated, InPieces, Net, assert_same, fit, loader, trainer
from lightning.pytorch.profilers import SimpleProfiler

import sparkgap
import sparkgap.fabric

pytestmark = pytest.mark.xla
STEP = "[Strategy]SingleDeviceXLAStrategy.training_step"


def spans(folder):
    """Counts the names in the file for Perfetto. TensorBoard's lies beside it."""
    (path,) = folder.glob("plugins/profile/*/*.trace.json.gz")
    assert [each.stat().st_size > 0 for each in path.parent.glob("*.xplane.pb")] == [True]
    trace = json.loads(gzip.decompress(path.read_bytes()))
    assert "metadata" not in trace
    return Counter(event["name"] for event in trace["traceEvents"] if "dur" in event)


def test_the_flag_writes_a_trace_with_hooks_and_programs_and_the_step_is_still_replayed(tmp_path):
    counts = Counts()
    run = fit(Evaluated, "require", lambda: [counts], profiler="XLA", logger=False, default_root_dir=tmp_path)
    names = spans(tmp_path)
    assert (
        names[STEP] == names["[Program]training_step"] == names["[LightningModule]Evaluated.on_train_batch_end"] == 12
    )
    assert names["[Program]validation_step"] == 5 and names["[Compile]"] > 0
    assert run.steps == (12, 0) and set(counts.per_step("executions")[2:]) == {1}


def test_only_the_chosen_batches_are_recorded_and_results_are_the_cpus(tmp_path):
    profiler = sparkgap.XLAProfiler(tmp_path, skip=4, batches=3)
    copying = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda *_: copy.deepcopy(profiler))
    run = fit(Net, "require", lambda: [copying], profiler=profiler)
    assert_same(run.observed(), fit(Net, "cpu").observed(), 2e-5)
    names = spans(tmp_path)
    assert (names[STEP], names["[Program]training_step"], names["[Compile]"]) == (3, 3, 0)


def test_pieces_and_the_update_are_named(tmp_path):
    fit(Net, callbacks=lambda: [InPieces()], profiler=sparkgap.XLAProfiler(tmp_path, skip=6, batches=2))
    names = spans(tmp_path)
    assert [
        names[f"[Program]{name}"] for name in ("a piece, forward", "a piece, backward", "the optimizer's update")
    ] == [2] * 3


def test_evaluation_counts_its_own_batches(tmp_path):
    trainer(profiler=sparkgap.XLAProfiler(tmp_path, skip=1, batches=1)).test(Evaluated(), verbose=False)
    assert spans(tmp_path)["[Program]test_step"] == 1


def test_a_fit_that_fails_leaves_its_trace_and_room_for_the_next(tmp_path):
    failing = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda t, *_: 1 / (3 - t.global_step))
    with pytest.raises(ZeroDivisionError) as kept:  # It keeps the profiler alive.
        fit(Net, callbacks=lambda: [failing], profiler=sparkgap.XLAProfiler(tmp_path))
    assert kept.traceback and spans(tmp_path)[STEP] == 3
    with sparkgap.XLAProfiler(tmp_path / "next"), pytest.raises(RuntimeError, match="Another XLAProfiler"):
        sparkgap.XLAProfiler(tmp_path / "third").__enter__()


def test_fabric_records_a_block(tmp_path):
    fabric = L.Fabric(strategy=sparkgap.fabric.SingleDeviceXLAStrategy(replay="require"))
    net = Net()
    model, optimizer = fabric.setup(net.net, net.configure_optimizers())

    @sparkgap.fabric.replay
    def step(batch):
        optimizer.zero_grad()
        fabric.backward(torch.nn.functional.cross_entropy(model(batch[0]), batch[1]))
        optimizer.step()

    with sparkgap.fabric.XLAProfiler(tmp_path, batches=1) as profiler:
        for batch in fabric.setup_dataloaders(loader(4)):
            with profiler.profile("my_next"):
                step(batch)
    fabric.strategy.teardown()
    names = spans(tmp_path)
    assert names["my_next"] == names["[Program]step"] == 4


@pytest.mark.parametrize("options", [{"skip": -1}, {"batches": 0}, {"batches": 2.5}, {"skip": "3"}])
def test_a_bad_count_is_quoted(options):
    ((name, value),) = options.items()
    with pytest.raises(ValueError, match=f"{name}={value!r} is not valid"):
        sparkgap.XLAProfiler(**options)


def test_a_remote_folder_is_refused_before_any_work():
    with pytest.raises(ValueError, match=r"'memory://traces'\. Pass XLAProfiler a local folder"):
        sparkgap.XLAProfiler("memory://traces").__enter__()


def test_the_strategy_is_asked_for_the_profiler_and_leaves_others_alone():
    assert type(trainer(profiler="xla").profiler) is sparkgap.XLAProfiler
    assert (
        type(trainer(profiler="simple").profiler) is type(trainer("cpu", profiler="simple").profiler) is SimpleProfiler
    )
