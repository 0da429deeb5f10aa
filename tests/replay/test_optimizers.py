"""The update of each of torch's optimizers is part of the step's program, and leaves the state that torch would."""

import pytest
import torch
from harness import Counts, Net, Operators, assert_same, fit, loader, matches_cpu
from torch import nn, optim

from sparkgap.engines.packs import Pack

pytestmark = pytest.mark.xla

DECAY = {"weight_decay": 0.1, "maximize": True}
OPTIONS = {
    "Adadelta": ({}, {"rho": 0.5, "eps": 1e-3, **DECAY}),
    "Adafactor": ({}, {"lr": 0.6, "beta2_decay": -0.3, "eps": (0.05, 0.3), "d": 1.2, **DECAY}),
    "Adagrad": ({"initial_accumulator_value": 0.01}, {"lr_decay": 0.2, "eps": 0.1, **DECAY}),
    "Adamax": ({}, {"betas": (0.5, 0.8), "eps": 0.01, **DECAY}),
    "ASGD": ({}, {"lambd": 0.5, "alpha": 0.6, "t0": 2, **DECAY}),
    "Muon": ({}, {"nesterov": False, "momentum": 0.6, "ns_steps": 2, "adjust_lr_fn": "match_rms_adamw"}),
    "NAdam": ({"weight_decay": 0.1}, {"momentum_decay": 2.0, "eps": 0.01, "decoupled_weight_decay": True, **DECAY}),
    "RAdam": ({"weight_decay": 0.1}, {"betas": (0.5, 0.9), "eps": 0.01, "decoupled_weight_decay": True, **DECAY}),
    "RMSprop": ({"eps": 1e-3}, {"alpha": 0.8, "momentum": 0.5, "centered": True, **DECAY}),
    "Rprop": ({}, {"etas": (0.3, 1.5), "step_sizes": (0.004, 0.02), "maximize": True}),
}


def optimized_by(name):
    class Optimized(Net):
        """The first group is packed. The second has a parameter that is too large for that."""

        def build(self):
            return nn.Sequential(nn.Linear(16, 260, name != "Muon"), nn.Tanh(), nn.Linear(260, 4, name != "Muon"))

        def configure_optimizers(self):
            first, second = OPTIONS[name]
            small, large = self.net[2].parameters(), self.net[0].parameters()
            optimizer = getattr(optim, name)([{"params": small}, {"params": large, **second}], **first)
            return [optimizer], [{"scheduler": optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]

        def train_dataloader(self):
            return loader(8)

    return Optimized


def kinds(run):
    states = run.trainer.optimizers[0].state_dict()["state"]
    return {index: [(name, value.dtype, value.shape) for name, value in states[index].items()] for index in states}


@pytest.mark.parametrize("name", OPTIONS)
def test_a_scheduled_update_is_part_of_the_one_program(name):
    counts = Counts()
    run, expected = fit(optimized_by(name), callbacks=lambda: [counts]), fit(optimized_by(name), "cpu")
    assert_same(run.observed(), expected.observed(), 2e-4 if name == "Muon" else 2e-5)  # Muon works in bfloat16.
    assert kinds(run) == kinds(expected)
    assert (run.steps, run.report.fallbacks, run.report.notes) == ((8, 0), [], [])
    assert [counts.per_step(kind)[3:] for kind in ("compiles", "executions", "uploads")] == [[0] * 4, [1] * 4, [1] * 4]


@pytest.mark.parametrize("name", ["ASGD", "NAdam"])
def test_scalars_on_the_host_resume_from_the_cpu_and_back(name, tmp_path):
    path = None
    for epochs, replay in enumerate(["cpu", True, "cpu"], 1):
        run = fit(optimized_by(name), replay, ckpt_path=path, max_epochs=epochs)
        assert replay == "cpu" or (run.steps, run.report.notes) == ((8, 0), [])
        run.trainer.save_checkpoint(path := tmp_path / f"{epochs}.ckpt")
    expected = fit(optimized_by(name), "cpu", max_epochs=3)
    for part in ("weights", "optimizers"):
        assert_same(run.observed()[part], expected.observed()[part], 2e-5)


def test_optimizers_with_the_same_state_share_no_program():
    class Three(Net):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers()[batch_idx % 3].step()

        def configure_optimizers(self):
            return [kind(self.parameters(), eps=1e-3) for kind in (optim.Adam, optim.RAdam, optim.NAdam)]

    assert matches_cpu(Three, limit_train_batches=6).report.notes == []


def test_what_torch_refuses_is_still_refused():
    class TooLong(Net):
        def configure_optimizers(self):
            return torch.optim.Muon([self.net[0].weight], ns_steps=100)

    with pytest.raises(ValueError, match="less than 100"):
        fit(TooLong)


class Lion(optim.Optimizer):
    """As libraries write theirs: a count in Python, a closure, and factors that follow a schedule."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state.update(step=0, mean=torch.zeros_like(parameter))
                state["step"] += 1
                state["mean"].mul_(0.9).add_(parameter.grad, alpha=0.1)
                self.apply(parameter, state["mean"], group["lr"] / (1 - 0.9 ** state["step"]))
        return loss

    def apply(self, parameter, mean, size):
        parameter.addcdiv_(mean, mean.abs() + 0.1, value=-size)


class Listed(Lion):
    def apply(self, parameter, mean, size):
        torch._foreach_mul_([parameter], 1 - size / 10)
        torch._foreach_add_([parameter], [mean], alpha=-size)


class Renamed(optim.AdamW):
    pass


class Shrinking(optim.Adam):
    def step(self, closure=None):
        loss = super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            parameter.data.mul_(0.99)
        return loss


class Wrapping(optim.Optimizer):
    def __init__(self, parameters):
        self.inner = optim.Adam(parameters)
        super().__init__(self.inner.param_groups, {})

    def step(self, closure=None):
        return self.inner.step(closure)


def hooked(parameters):
    optimizer = optim.Adam(parameters)
    optimizer.register_step_post_hook(lambda *_: optimizer.param_groups[0]["params"][0].data.mul_(0.99) is None or None)
    return optimizer


@pytest.mark.parametrize("make", [Lion, Listed, Renamed, Shrinking, Wrapping, hooked])
def test_any_optimizers_update_is_compiled_once(make):
    class Own(Net):
        def configure_optimizers(self):
            optimizer = make(self.parameters())
            return [optimizer], [{"scheduler": optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]

    counts, operators = Counts(), Operators(from_batch=8)
    run = matches_cpu(Own, callbacks=lambda: [counts, operators])
    assert (run.steps, run.report.notes, run.warnings) == ((12, 0), [], [])
    assert sum(counts.per_step("compiles")[-5:]) == 0
    assert not operators.names & {"sqrt", "addcdiv_", "abs", "_foreach_mul_"}


@pytest.mark.parametrize(
    "change",
    [lambda _: None, torch.Tensor.neg_, torch.Tensor.t_, lambda view: setattr(view, "data", view.flip(0))],
    ids=["none", "values", "order", "data"],
)
def test_a_download_of_packed_views_has_their_present_values(runtime, change):
    values, shapes = torch.arange(11.0), [torch.Size([2]), torch.Size([3, 3])]
    flat, other = runtime.upload([values, torch.ones(2)])
    pack, expected = Pack(flat, shapes, runtime), values[2:].view(3, 3).clone()
    change(pack.views[1])
    change(expected)
    copies = runtime.download([pack.views[1], other, pack.views[0], pack.views[0][1:]])
    assert [copy.tolist() for copy in copies] == [expected.tolist(), [1, 1], [0, 1], [1]]


def test_a_pack_holds_adopted_state_that_was_assigned_data_before(runtime):
    flat, *state = runtime.upload([torch.zeros(8), torch.zeros(4), torch.zeros(4)])
    state[0].data = state[0].clone()
    pack = Pack(flat, [each.shape for each in state], runtime)
    pack.adopt(state)
    assert pack.holds(state)


@pytest.mark.parametrize("has_hook", [False, True])
@pytest.mark.parametrize(("kind", "options"), [(torch.optim.Adam, {"foreach": True}), (torch.optim.ASGD, {"t0": 1})])
def test_weights_that_share_their_memory_are_updated_in_turn(kind, options, has_hook):
    class Sharing(Net):
        def build(self):
            layers = [torch.nn.Linear(16, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4)]
            layers[2].bias.data = layers[0].bias.data
            return torch.nn.Sequential(*layers)

        def configure_optimizers(self):
            optimizer = kind(self.parameters(), lr=0.1, **options)
            if has_hook:
                optimizer.register_step_pre_hook(lambda *_: None)
            return optimizer

    matches_cpu(Sharing, max_steps=4)
