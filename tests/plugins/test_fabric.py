import pickle

import lightning as L
import lightning_fabric
import pytest
import torch
from harness import Counts, assert_same, loader, on_device
from models import CNN, Transformer
from state.test_checkpoints import Noisy

import sparkgap.fabric
import sparkgap.standalone.fabric

pytestmark = pytest.mark.xla


@pytest.fixture
def on_xla():
    strategies = []

    def make(package=L, ours=sparkgap.fabric, **options):
        flags = on_device(ours)
        strategies.append(flags["strategy"])
        return package.Fabric(**flags, **options)

    yield make
    for strategy in reversed(strategies):
        strategy.teardown()


def set_up(fabric, model_class, optimizer_class=torch.optim.AdamW, seed=0):
    L.seed_everything(seed, verbose=False)
    with fabric.init_module():
        model = model_class()
    model.forward = model.loss
    optimizer = optimizer_class(model.parameters(), lr=0.01, eps=1e-3)
    return *fabric.setup(model, optimizer), torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def epoch(fabric, model, optimizer, schedule, accumulate=1, batches=6):
    losses = []
    for index, batch in enumerate(fabric.setup_dataloaders(loader(batches, shuffle=True))):
        loss = model(batch)
        fabric.backward(loss)
        if (index + 1) % accumulate == 0:
            fabric.clip_gradients(model, optimizer, max_norm=1.0, error_if_nonfinite=False)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        losses.append(loss.detach())
    return losses


def trained(fabric, *arguments, **options):
    model, optimizer, schedule = set_up(fabric, *arguments)
    return epoch(fabric, model, optimizer, schedule, **options), model.state_dict(), optimizer.state_dict()


@pytest.mark.parametrize(
    ("model", "optimizer", "accumulate"), [(Transformer, torch.optim.AdamW, 1), (CNN, torch.optim.RMSprop, 2)]
)
def test_a_loop_gives_the_cpus_result(engine, on_xla, model, optimizer, accumulate):
    fabric = on_xla()
    actual = trained(fabric, model, optimizer, accumulate=accumulate)
    assert {tensor.device.type for tensor in actual[1].values()} == {engine.device_type}
    assert_same(actual, trained(L.Fabric(accelerator="cpu"), model, optimizer, accumulate=accumulate), 5e-5)
    assert fabric.strategy.report().pieced_steps == 6 // accumulate


def test_the_standalone_package(on_xla):
    fabric = on_xla(lightning_fabric, sparkgap.standalone.fabric)
    assert isinstance(fabric.strategy, lightning_fabric.strategies.Strategy)
    assert_same(trained(fabric, CNN), trained(L.Fabric(accelerator="cpu"), CNN), 5e-5)


@pytest.mark.parametrize(("precision", "weights"), [("bf16-true", torch.bfloat16), ("bf16-mixed", torch.float32)])
def test_precision(on_xla, precision, weights):
    fabric, seen = on_xla(precision=precision), []
    model = fabric.setup(CNN().net)
    model.module[1].register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    output = model(torch.ones(2, 16, device=fabric.device))
    assert (model.module[1].weight.dtype, seen, output.dtype) == (weights, [torch.bfloat16], torch.float32)


def test_steps_evaluations_and_accumulation_compile_once(on_xla):
    fabric = on_xla()
    model, optimizer, schedule = set_up(fabric, Noisy)

    def compiles(batches):
        before = Counts.now()["compiles"]
        epoch(fabric, model, optimizer, schedule, accumulate=batches // 2, batches=batches)
        with torch.no_grad():
            total = 0
            for batch in fabric.setup_dataloaders(loader(batches)):
                total = total + model(batch)
        assert total.item() > 0
        return Counts.now()["compiles"] - before

    compiles(8), compiles(8)
    assert compiles(24) == 0


def test_plain_backward_inference_mode_and_a_closure(on_xla):
    def journey(fabric):
        L.seed_everything(0)
        model = fabric.setup_module(CNN().net)
        optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), lr=0.1, fused=True))
        x = fabric.to_device(next(iter(loader()))[0])
        optimizer.step(lambda: model(x).square().mean().backward())
        with torch.inference_mode():
            return model.eval()(x).cpu(), model(fabric.to_device(torch.ones(3, 16))).argmax(1).tolist()

    assert_same(journey(on_xla()), journey(L.Fabric(accelerator="cpu")), 2e-5)


def test_a_resume_equals_the_unbroken_loop(on_xla):
    fabric = on_xla()
    state = dict(zip(("model", "optimizer", "schedule"), set_up(fabric, Noisy), strict=True))
    epoch(fabric, *state.values())
    fabric.save("state.ckpt", state)
    fabric.save("weights.ckpt", state["model"].state_dict())
    unbroken = epoch(fabric, *state.values()), state["model"].state_dict()

    fabric = on_xla()
    state = dict(zip(state, set_up(fabric, Noisy, seed=1), strict=True))
    assert fabric.load("state.ckpt", state) == {}
    assert_same((epoch(fabric, *state.values()), state["model"].state_dict()), unbroken)
    Noisy().load_state_dict(torch.load("weights.ckpt", weights_only=True))


def test_an_optimizer_may_have_state_before_setup(on_xla):
    def journey(fabric):
        L.seed_everything(0)
        model, x = CNN().net, next(iter(loader()))[0]
        optimizer = torch.optim.Adam(model.parameters(), eps=1e-3)
        for moved in (False, True):
            if moved:
                (model, optimizer), x = fabric.setup(model, optimizer), fabric.to_device(x)
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        return model.state_dict(), optimizer.state_dict()

    assert_same(journey(on_xla()), journey(L.Fabric(accelerator="cpu")), 2e-5)


@pytest.mark.engine("jax", "torch_xla")
def test_a_trainer_may_run_while_a_fabric_is_alive(on_xla):
    from harness import matches_cpu

    fabric = on_xla()
    first = trained(fabric, Noisy)
    assert matches_cpu(CNN, limit_train_batches=2).steps == (2, 0)
    assert_same(trained(fabric, Noisy), first)
    assert type(pickle.loads(pickle.dumps(fabric.strategy))) is sparkgap.fabric.SingleDeviceXLAStrategy


@pytest.mark.engine("jax", "torch_xla")
def test_the_accelerator_alone_never_trains_on_the_cpu():
    with pytest.raises(Exception, match=r"strategy's is 'cpu'.*sparkgap\.fabric"):
        L.Fabric(accelerator=sparkgap.fabric.XLAAccelerator()).setup(CNN())
