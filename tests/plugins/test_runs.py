"""Several runs in one process, one after the other or at once."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import lightning as L
import pytest
import torch
from harness import Counts, Evaluated, InPieces, Net, assert_same, fit, in_new_process, loader, trainer
from torchmetrics import MeanMetric

import sparkgap.fabric

pytestmark = pytest.mark.xla


class Measured(Evaluated):
    def __init__(self):
        super().__init__()
        self.mean = MeanMetric()

    def training_step(self, batch, batch_idx):
        self.mean.update(batch[0].sum())
        return super().training_step(batch, batch_idx)


class Reading(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * batch[0].max().item()


def with_trainer(module, replay=True):
    return fit(module, replay, limit_train_batches=2, limit_val_batches=1).module


def with_fabric(module=Net, replay=True, during=lambda: None, tears_down=True):
    fabric = L.Fabric(strategy=sparkgap.fabric.SingleDeviceXLAStrategy(replay=replay))
    model = module()
    optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))[1]

    @sparkgap.fabric.replay
    def step(batch):
        optimizer.zero_grad()
        fabric.backward(model.loss(batch))
        optimizer.step()

    try:
        for batch in fabric.setup_dataloaders(loader(2)):
            step(batch)
            during()
    finally:
        if tears_down:
            fabric.strategy.teardown()
    return model


def left_open(module, replay):
    return with_fabric(module, replay, tears_down=False)


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize(
    ("train", "module"), [(with_trainer, Measured), (with_trainer, Reading), (with_fabric, Net), (left_open, Net)]
)
def test_a_deleted_model_is_freed(train, module, replay):
    model = train(module, replay)
    references = [weakref.ref(each) for each in (model, *model.parameters())]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)


@pytest.mark.parametrize("hooks", [[], [InPieces()]], ids=["whole", "pieces"])
def test_a_run_leaves_no_tensor_on_the_device(engine, hooks):
    def count_after_a_run():
        fit(Net, callbacks=lambda: hooks, limit_train_batches=2)
        gc.collect()
        return sum(type(each) is torch.Tensor and each.device.type == engine.device_type for each in gc.get_objects())

    assert count_after_a_run() >= count_after_a_run()


@pytest.mark.parametrize("second", [lambda: with_trainer(Net), with_fabric], ids=["trainer", "fabric"])
def test_a_run_in_a_second_thread_is_refused_until_the_first_has_ended(second):
    def try_second(*_):
        with pytest.raises(RuntimeError, match=r"thread 'MainThread' has a run.*in another process"):
            pool.submit(second).result(60)

    class Interrupted(Net):
        on_train_batch_end = try_second

    with ThreadPoolExecutor(1) as pool:
        with_fabric(during=try_second)
        first = with_trainer(Interrupted)
        assert isinstance(pool.submit(second).result(60), Net)
    assert_same(first.state_dict(), with_trainer(Net, "cpu").state_dict(), 2e-5)


def test_of_two_fits_that_start_together_one_finishes():
    barrier, refused = threading.Barrier(2), threading.Event()

    class Waiting(Net):
        def on_train_start(self):
            assert refused.wait(60)

    def run(module, fitter):
        barrier.wait()
        try:
            fitter.fit(module)
        except RuntimeError as error:
            refused.set()
            return str(error)
        return fitter.strategy.report().replayed_steps

    with ThreadPoolExecutor(2) as pool:
        steps, error = sorted(pool.map(run, [Waiting(), Waiting()], [trainer(), trainer()], timeout=120), key=str)
    assert steps == 12 and "has a run on XLA devices" in error


def test_the_first_run_of_a_process_draws_the_cpus_numbers_on_the_host(tmp_path):
    in_new_process(f"""
    import random, sys
    import numpy as np, torch
    from harness import InPieces, Net, assert_same, fit

    class Drawing(Net):
        def on_train_batch_end(self, *_):
            self.seen += [random.random(), np.random.rand(), torch.rand(()).item()]

    assert not {{"jax", "torch_xla"}} & sys.modules.keys()
    options = dict(max_steps=2, enable_checkpointing=True, default_root_dir={str(tmp_path)!r})
    runs = [fit(Drawing, **options), fit(Drawing, callbacks=lambda: [InPieces()], **options)]
    assert_same([run.module.seen for run in runs], [fit(Drawing, "cpu", **options).module.seen] * 2)
    """)


def test_a_plain_run_launches_its_steps_and_nothing_else():
    class Predicting(Net):
        def predict_step(self, batch, batch_idx):
            return self.net(batch[0])

        test_step = predict_step

    for run in ("fit", "test", "predict"):
        before = Counts.now()["executions"]
        getattr(trainer(), run)(Predicting(), loader(3))
        assert Counts.now()["executions"] - before == 3, run
    with pytest.warns(UserWarning, match="across ranks is zero"):
        trainer().fit(Net(), [])
