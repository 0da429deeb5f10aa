"""A job under FSDP."""

import copy
import gc

import lightning as L
import pytest
import torch
from harness import assert_same, loader, trainer
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from models import Block, Blocks, Stacked, Thawing
from rank import (
    Shared,
    against_cpu,
    backend,
    events,
    fabric_loop,
    main,
    on_one_cpu,
    on_ranks,
    seeded,
    stand_in,
    weights_of,
    world,
)
from torch import distributed, nn
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy

import sparkgap
import sparkgap.fabric


def ours(package=sparkgap, **options):
    return on_ranks(backend.fsdp, package, **{"auto_wrap_policy": {Block}, **options})


def matches(make, where, **flags):
    return against_cpu(make, where, read=weights_of, **flags)


class Model(Shared, Stacked):
    pass


def parity():
    matches(Model, ours(), accumulate_grad_batches=4, gradient_clip_val=0.2)
    matches(Model, ours(auto_wrap_policy=None), gradient_clip_val=0.01, gradient_clip_algorithm="value")
    matches(Model, ours(auto_wrap_policy=lambda **given: size_based_auto_wrap_policy(**given, min_num_params=200)))
    dtypes = set()
    note = LambdaCallback(on_train_start=lambda _, m: m.net[1].register_forward_hook(lambda *a: dtypes.add(a[2].dtype)))
    matches(Model, ours(), precision="bf16-mixed", tolerance=0.02, callbacks=[note])
    assert dtypes == {torch.bfloat16}


def share_of_state():
    class Wide(Shared):
        def build(self):
            return nn.Sequential(nn.Linear(16, 1024), *(nn.Linear(1024, 1024) for _ in range(8)), nn.Linear(1024, 4))

    if stand_in:
        gc.collect()
        usage, held, module = stand_in.loaded.usage, [], seeded(Wide)
        state = 4 * sum(parameter.nbytes for parameter in module.parameters())  # With gradients and two moments.
        before = usage.peak = usage.in_use
        note = LambdaCallback(on_train_batch_end=lambda *_: held.append(usage.in_use - before))
        trainer(**ours(auto_wrap_policy=None), callbacks=[note], limit_train_batches=2, limit_val_batches=0).fit(module)
        assert 0.5 <= max(held) / state <= 0.55 and (usage.peak - before) / state <= 0.75, (held, usage.peak, state)


def recomputing():
    class Counting(Model):
        def on_train_start(self):
            self.net[1].inner.register_forward_pre_hook(lambda *_: self.seen.append(torch.is_grad_enabled()))

    assert sum(matches(Counting, ours(activation_checkpointing_policy={Block})).lightning_module.seen) == 12

    class Noisy(Model):
        def build(self):
            return Blocks(lambda: nn.Sequential(nn.BatchNorm1d(15), nn.Dropout(0.3)))

    def fit(**options):
        torch.manual_seed(distributed.get_rank())
        (fitter := trainer(**ours(**options))).fit(seeded(Noisy))
        return weights_of(fitter)

    assert_same(fit(activation_checkpointing_policy={Block}), fit(), 1e-6)


class Late(Model):
    def __init__(self):
        super().__init__()
        self.net = None

    def configure_model(self):
        self.net = self.net or seeded(self.build)


class Thaws(Thawing, Model):
    layer = 1


class Tied(Model):
    """One weight is in two units, one is outside all, and one is never used."""

    def __init__(self):
        super().__init__()
        self.net[2].inner.weight = self.net[1].inner.weight
        self.scale, self.never = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(3))

    def loss(self, batch):
        return super().loss((batch[0] * self.scale, batch[1]))


def kinds_of_model():
    for model in (Late, Thaws, Tied):
        matches(model, ours())
    before = len(events)
    matches(Model, ours(compile=True))
    assert not stand_in or "compile" in events[before:]


def logged_norms():
    class Logging(Model):
        def on_before_optimizer_step(self, optimizer):
            self.log("sum", self.net[0].weight.detach().sum(), on_epoch=True)
            self.log("norm", nn.utils.get_total_norm([parameter.grad for parameter in self.parameters()]))
            self.seen.append([bool(self.net[3].bias.sum() > 0), float(self.net[3].bias.detach().max())])
            self.seen.append(torch.linalg.vector_norm(self.net[0].weight.grad).item())

    def observed(**where):
        (fitter := trainer(**where, limit_val_batches=0)).fit(module := seeded(Logging))
        return {name: float(value) for name, value in fitter.callback_metrics.items() if name != "loss"}, module.seen

    assert_same(observed(**ours()), observed(accelerator="cpu", devices=1), 1e-4)


def other_loops():
    fitter, expected = trainer(**ours()), seeded(Model)
    fitter.fit(module := seeded(Model))
    expected.load_state_dict(weights_of(fitter))
    alone = trainer("cpu", devices=1)
    assert_same(fitter.validate(module, verbose=False), alone.validate(expected, verbose=False), 1e-4)
    rows = loader().dataset[:8][0]
    predicted = fitter.predict(module, iter([[rows]]))
    assert_same(predicted, alone.predict(expected, iter([[rows]])), 1e-4)
    with pytest.raises(RuntimeError, match="each needs all others for every batch"):
        fitter.predict(module, loader(1, 1, extra_rows=world))


def resumed(path, **options):
    """The second epoch, against both on one CPU."""
    fitter, alone = trainer(**ours(**options), max_epochs=2), trainer("cpu", devices=1, max_epochs=2)
    fitter.fit(Model(), ckpt_path=path)
    alone.fit(expected := seeded(Model))
    assert_same(weights_of(fitter), expected.state_dict(), 1e-4)


def checkpoints():
    for kind in ("full", "sharded"):
        saving = {"enable_checkpointing": True, "callbacks": [ModelCheckpoint(".", kind)]}
        trainer(**ours(state_dict_type=kind), **saving).fit(seeded(Model))
        resumed(f"{kind}.ckpt")
    (alone := trainer("cpu", devices=1)).fit(seeded(Model))
    alone.save_checkpoint(f"cpu-{distributed.get_rank()}.ckpt")
    distributed.barrier()
    resumed("cpu-0.ckpt")


def with_fabric():
    def reload(fabric, state):
        fabric.save(path := f"loop-{fabric.strategy.state_dict_type}.ckpt", state)
        earlier = copy.deepcopy(state["optimizer"].state_dict()["state"])
        for parameter in state["net"].parameters():
            parameter.detach().zero_()
        state["optimizer"].state.clear()
        fabric.load(path, state)
        for number, now in state["optimizer"].state_dict()["state"].items():
            assert torch.equal(now["momentum_buffer"].to_local(), earlier.pop(number)["momentum_buffer"].to_local())
        assert not earlier

    expected = fabric_loop(on_one_cpu(), Blocks)
    for kind in ("full", "sharded"):
        fabric = L.Fabric(**ours(sparkgap.fabric, state_dict_type=kind))
        assert_same(fabric_loop(fabric, Blocks, finish=reload), expected, 1e-4)
        if fabric.is_global_zero:
            fabric.strategy.remove_checkpoint("fabric.ckpt")
        distributed.barrier()


def refusals():
    class Uneven(Model):
        def __init__(self):
            super().__init__()
            self.scales = nn.ParameterList(torch.ones(2) for _ in range(world))

        def loss(self, batch):
            return super().loss(batch) * self.scales[self.global_rank].mean()

    class Holding(Model):
        def __init__(self, net):
            super().__init__()
            self.net = net
            self.save_hyperparameters(logger=False)

    def with_attribute(name, value):
        setattr(module := Model(), name, value)
        return module

    for module, error, message in (
        (Uneven(), RuntimeError, "ranks have used different parameters"),
        (Holding(Blocks()), ValueError, r"ignore=\['net'\]"),
        (with_attribute("automatic_optimization", False), MisconfigurationException, "automatic_optimization=False"),
        (with_attribute("one", nn.Parameter(torch.ones(()))), ValueError, "one cannot be sharded, as it has no dim"),
        (with_attribute("late", nn.LazyLinear(2)), ValueError, "late.weight cannot be sharded, as it has no shape"),
        (with_attribute("meta", nn.Linear(2, 2, device="meta")), ValueError, "meta.weight .* on the meta device"),
    ):
        with pytest.raises(error, match=message):
            trainer(**ours()).fit(module)


main(
    {
        "all": [
            parity,
            share_of_state,
            recomputing,
            kinds_of_model,
            logged_norms,
            other_loops,
            checkpoints,
            with_fabric,
            refusals,
        ],
        "resume": [lambda: resumed("full.ckpt"), lambda: resumed("sharded.ckpt")],
    }
)
