"""SIGTERM, Ctrl-C and exceptions."""

import multiprocessing
import re
import signal
import threading
import time
from pathlib import Path

import lightning as L
import pytest
import torch
from harness import Evaluated, Net, assert_same, fit, loader, on_device, trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from state.test_checkpoints import Noisy, final_state

import sparkgap.fabric
from sparkgap.plugins.private import loops
from sparkgap.plugins.trainer.fit import Fit
from sparkgap.state.interrupts import HeldInterrupt, restoring_handlers

xla = pytest.mark.xla
both = pytest.mark.parametrize("replay", [True, False])


@pytest.fixture(autouse=True)
def _ctrl_c_works():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def sigterm_in_batch(number):
    def send(trainer, *_):
        if trainer.fit_loop.total_batch_idx == number:
            signal.raise_signal(signal.SIGTERM)

    return lambda: [LambdaCallback(on_train_batch_start=send)]


def assert_cpus_weights_after(steps, module):
    assert all(tensor.is_cpu for tensor in module.state_dict().values())
    assert_same(module.state_dict(), fit(type(module), "cpu", max_steps=steps).module.state_dict(), 2e-5)
    module.loss(next(iter(loader()))).backward()


@xla
@both
@pytest.mark.parametrize(("flags", "step"), [({}, 5), ({"accumulate_grad_batches": 3}, 2)])
def test_sigterm_finishes_the_step_and_says_how_to_resume(capsys, flags, step, replay):
    with pytest.raises(SIGTERMException):
        fit(Net, replay, sigterm_in_batch(4), enable_checkpointing=True, plugins=[AsyncCheckpointIO()], **flags)
    path = re.search(rf"at step {step}\. To resume: trainer\.fit\(model, ckpt_path='(.+)'\)", capsys.readouterr().err)[
        1
    ]
    assert_same(torch.load(path)["state_dict"], fit(Net, "cpu", max_steps=step, **flags).module.state_dict(), 2e-5)
    resumed = fit(Net, replay, ckpt_path="last", enable_checkpointing=True, **flags)
    assert sum(resumed.steps) == 12 - step * flags.get("accumulate_grad_batches", 1)


@xla
def test_sigterm_in_an_epochs_last_batch_resumes_exactly():
    with pytest.raises(SIGTERMException):
        fit(Noisy, callbacks=sigterm_in_batch(3), enable_checkpointing=True, logger=False, max_epochs=3)
    resumed = fit(Noisy, ckpt_path="checkpoints/last-sigterm.ckpt", max_epochs=3)
    assert_same(final_state(resumed), final_state(fit(Noisy, max_epochs=3)))


@xla
def test_sigterm_writes_nothing_if_checkpointing_is_off(capsys):
    with pytest.raises(SIGTERMException):
        fit(Net, callbacks=sigterm_in_batch(1))
    assert "nothing was saved" in capsys.readouterr().err and not list(Path().iterdir())


@xla
@both
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_before_optimizer_step"])
def test_after_an_exception_the_model_has_the_last_finished_step(hook, error, replay):
    def fail(trainer, *_):
        if trainer.global_step == 4:
            raise error

    L.seed_everything(0)
    module = Net()
    with pytest.raises((error, SystemExit)):
        trainer(replay, callbacks=[LambdaCallback(**{hook: fail})]).fit(module)
    assert_cpus_weights_after(4, module)


@xla
@both
def test_ctrl_c_waits_for_a_step_that_is_not_replayed_whole(replay):
    class Interrupted(Net):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            if batch_idx == 2 and not loss.is_cpu:
                signal.raise_signal(signal.SIGINT)
            return loss

    L.seed_everything(0)
    module = Interrupted()
    with pytest.raises(SystemExit):
        trainer(replay).fit(module)
    assert_cpus_weights_after(3, module)


@xla
@both
def test_ctrl_c_halfway_through_an_update_waits_for_its_end(monkeypatch, replay):
    from sparkgap.backends.xla import XLABackend
    from sparkgap.replay.update import elementwise

    owner, name = (type(XLABackend().start(0)), "fill") if replay else (elementwise, "store")
    original, fitter, sent = getattr(owner, name), trainer(replay), []

    def interrupted(*args):
        if fitter.global_step == 4 and not sent:
            sent.append(True)
            signal.raise_signal(signal.SIGINT)
        return original(*args)

    monkeypatch.setattr(owner, name, interrupted)
    L.seed_everything(0)
    module = Net()
    with pytest.raises(SystemExit):
        fitter.fit(module)
    assert fitter.global_step == 5
    with pytest.raises(KeyboardInterrupt):  # The next one is no longer held.
        signal.raise_signal(signal.SIGINT)
    assert_cpus_weights_after(5, module)


@xla
def test_a_failed_compile_leaves_what_the_step_stored_readable(engine, monkeypatch):
    class Storing(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(16))

        def training_step(self, batch, batch_idx):
            self.mean = batch[0].mean(0)
            return self.loss(batch)

    def fail(*_):
        raise MemoryError

    engine.before_compiles(monkeypatch, fail)
    module = Storing()
    with pytest.raises(MemoryError):
        trainer().fit(module)
    assert_same(module.mean, next(iter(loader()))[0].mean(0), 1e-6)


def test_a_second_ctrl_c_does_not_wait():
    held = HeldInterrupt()
    with restoring_handlers():
        held.hold()
        signal.raise_signal(signal.SIGINT)
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    ("hook", "evaluates_together", "step"),
    [("on_train_batch_start", False, 1), ("on_validation_start", False, 2), ("on_validation_start", True, 3)],
)
def test_a_requeue_waits_for_the_ranks_unless_they_evaluate_apart(hook, evaluates_together, step, monkeypatch):
    def send(*_):
        if not sent:
            sent.append(True)
            signal.raise_signal(signal.SIGUSR1)

    sent, commands = [], []
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", commands.append)
    flags = {"max_steps": 4, "val_check_interval": 2, "num_sanity_val_steps": 0, "plugins": [SLURMEnvironment()]}
    fitter = trainer("cpu", callbacks=[LambdaCallback(**{hook: send})], **flags)
    state = Fit(fitter)
    with (
        loops.noting_requeue(fitter, lambda: state.note_requeue(evaluates_together)),
        loops.stopping_between_steps(fitter, lambda _: state.agree_on_signals()),
    ):
        fitter.fit(Evaluated())
    assert (torch.load("hpc_ckpt_1.ckpt")["global_step"], len(commands), fitter.global_step) == (step, 1, 4)


@xla
@pytest.mark.parametrize("method", ["placeholder", "compile", "fill"])
def test_slurms_requeue_saves_a_finished_step(method, monkeypatch, tmp_path):
    from sparkgap.backends.xla import XLABackend

    owner, sent, commands = type(XLABackend().start(0)), [], []
    original = getattr(owner, method)

    def interrupted(*args):
        if not sent:
            sent.append(True)
            signal.raise_signal(signal.SIGUSR1)
        return original(*args)

    monkeypatch.setattr(owner, method, interrupted)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", commands.append)
    run = fit(Net, max_steps=2, plugins=[SLURMEnvironment()], default_root_dir=tmp_path)
    saved = torch.load(tmp_path / "hpc_ckpt_1.ckpt", weights_only=True)
    assert (saved["global_step"], run.steps, commands) == (1, (2, 0), [["scontrol", "requeue", "7"]])
    assert_same(saved["state_dict"], fit(Net, "cpu", max_steps=1).module.state_dict(), 2e-5)


@xla
def test_a_handler_waits_until_an_unmarked_forward_pass_has_compiled(engine, monkeypatch):
    def read_weights(*_):
        seen.append(module.state_dict()["0.bias"].cpu())

    seen, fabric = [], L.Fabric(**on_device(sparkgap.fabric))
    engine.before_compiles(monkeypatch, lambda *_: signal.raise_signal(signal.SIGUSR2))
    previous = signal.signal(signal.SIGUSR2, read_weights)
    try:
        bias = (module := Net().net)[0].bias.detach().clone()
        module = fabric.setup(module)
        module(torch.ones(3, 16, device=fabric.device))
        monkeypatch.undo()
        while any(isinstance(each, threading.Timer) for each in threading.enumerate()):
            time.sleep(0.01)
    finally:
        fabric.strategy.teardown()
        assert signal.signal(signal.SIGUSR2, previous) is read_weights
    assert_same(seen[0], bias)


@xla
def test_ctrl_c_waits_until_an_unmarked_forward_pass_has_compiled(engine, monkeypatch):
    fabric, finished = L.Fabric(**on_device(sparkgap.fabric)), []
    engine.before_compiles(monkeypatch, lambda *_: finished or signal.raise_signal(signal.SIGINT))
    monkeypatch.setattr("sparkgap.state.interrupts._send_again", lambda *_: None)  # The next call is to deliver it.
    try:
        module, x = fabric.setup(Net().net), torch.ones(3, 16, device=fabric.device)
        with pytest.raises(KeyboardInterrupt), torch.no_grad():
            for _ in range(2):
                finished.append(module(x))
        assert_same([each.cpu() for each in finished], [module(x).detach().cpu()], 1e-6)
    finally:
        fabric.strategy.teardown()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_process_that_is_forked_amid_a_step_takes_its_signals():
    with restoring_handlers():
        HeldInterrupt().hold()
        child = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=(signal.SIGINT,))
        child.start()
        child.join()
    assert child.exitcode == 1
