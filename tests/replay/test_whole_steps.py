"""Code at which Dynamo alone would break, or drop a check. It is replayed whole, or else gives the CPU's result."""

import copy
import os
import runpy

import lightning as L
import pytest
import torch
from harness import Evaluated, Net, fit, in_new_process, loader, marked_line, matches_cpu
from replay.capturing import Captured
from torch import distributions, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from sparkgap.core import locations
from sparkgap.report.record import Unreplayable


class Short(Net):
    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.1)

    def train_dataloader(self):
        return loader(4)


class Recurrent(Short):
    def build(self):
        self.register_buffer("carried", torch.zeros(1, 8, 4))
        return nn.ModuleList([nn.LSTM(8, 6, proj_size=4), nn.GRU(4, 4), nn.RNN(4, 2, bidirectional=True)])

    def loss(self, batch):
        x, state = self.net[1](self.net[0](batch[0].view(8, 2, 8).transpose(0, 1))[0], self.carried)
        self.carried = state.detach()
        return F.cross_entropy(self.net[2](x)[0][-1], batch[1])


class Normalised(Short, Evaluated):
    def build(self):
        with pytest.warns(FutureWarning):
            old = nn.utils.weight_norm(nn.Linear(16, 8, bias=False))
        new = nn.utils.parametrizations.weight_norm(nn.Linear(8, 4), dim=1)
        return nn.Sequential(old, nn.BatchNorm1d(8, momentum=None), nn.Tanh(), new)


class Causal(Short):
    def build(self):
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 1)

    def loss(self, batch):
        mask = nn.Transformer.generate_square_subsequent_mask(4, device=self.device)
        return F.cross_entropy(self.net(batch[0].view(-1, 4, 4), mask)[:, 1], batch[1])


class AssignsData(Short):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.net[0]).requires_grad_(False)
        self.register_buffer("codes", torch.eye(4))
        self.register_buffer("previous", torch.eye(4))

    def on_train_batch_start(self, *_):
        self.seen.append(self.codes.data)  # It keeps the old memory.

    def loss(self, batch):
        for slow, fast in zip(self.teacher.parameters(), self.net[0].parameters(), strict=True):
            slow.data = slow.data * 0.5 + fast.data * 0.5
        logits = self.net(batch[0]) @ self.codes  # On the CPU, the backward pass sees the new codes.
        self.seen.append(self.previous.data)
        self.previous.data = self.codes.data
        self.codes.data = self.codes * 0.5 + logits[:4]
        self.codes.data.mul_(0.9)
        self.seen.append(self.codes.detach())
        return F.cross_entropy(logits + self.previous[0] + self.teacher(batch[0])[:, :4], batch[1])


class ConstantMasks(Short):
    def loss(self, batch):
        x = self.net(batch[0])
        scores = x @ x.T
        others = scores[~torch.eye(len(x), dtype=torch.bool, device=x.device)].view(len(x), -1)
        mask = torch.ones_like(scores, dtype=torch.bool).triu(1)
        mask[0, 3:6] = False
        stacked = torch.stack([scores, scores.tanh()])
        stacked[..., mask] = stacked[:, mask].sin()
        return others.logsumexp(1).mean() + stacked.square().mean()


class Likelihood(Short):
    bad_scale = bad_sample = None

    def training_step(self, batch, batch_idx):
        logits, scale, sample = self.net(batch[0]), batch[2], batch[3]
        likelihood = distributions.LogNormal(logits, scale).log_prob(sample)  # here
        return -likelihood.mean() - distributions.Categorical(logits.softmax(1)).log_prob(batch[1]).mean()

    def on_before_batch_transfer(self, batch, dataloader_idx):
        signs = [-1.0 if self.global_step == step else 1.0 for step in (self.bad_scale, self.bad_sample)]
        return *batch, *(sign * batch[0][:, :4].exp() for sign in signs)


class RestoresInRegion(Short):
    def __init__(self):
        super().__init__()
        self.scales = None

    def on_train_batch_start(self, batch, batch_idx):
        self.seen.append(self.scales)
        self.scales = [None, None, [3.0], [3.0]][batch_idx]

    def region(self, x):
        previous, self.scales = self.scales, [x.mean(), *(self.scales or ())]
        result = self.net[1:](x * sum(self.scales))
        self.scales = previous
        return result

    def loss(self, batch):
        return F.cross_entropy(checkpoint(self.region, self.net[0](batch[0]), use_reentrant=True), batch[1])


class Asking(Short):
    def loss(self, batch):
        x = self.net(batch[0]).view(-1, 2, 2)
        dims, factor = torch.arange(1, x.dim()).tolist(), int(torch.tensor([2, 3], device=x.device).prod())
        is_plain = type(self.net[0].weight).__module__.startswith("torch.nn")
        answers = [is_plain, torch.jit.isinstance(x, torch.Tensor), torch.jit.isinstance(factor, str)]
        self.seen.append([dims, factor, answers])
        return x.square().sum(dims).mean() * factor


class Adapted(Short):
    reentrant = False

    def build(self):
        net = super().build()
        net[0].requires_grad_(False).register_forward_hook(lambda module, args, output: output.requires_grad_(True))
        return net

    def loss(self, batch):
        hidden, identity = self.net[0](batch[0]), torch.eye(4, device=self.device)
        identity.requires_grad = False
        self.seen.append(hidden.requires_grad)
        return F.cross_entropy(checkpoint(self.net[1:], hidden, use_reentrant=self.reentrant) @ identity, batch[1])


class AdaptedReentrant(Adapted):
    reentrant = True


@pytest.mark.xla
@pytest.mark.parametrize(
    "model",
    [
        *(Recurrent, Normalised, Causal, AssignsData, ConstantMasks, Likelihood),
        *(RestoresInRegion, Asking, Adapted, AdaptedReentrant),
    ],
)
def test_replayed_whole_with_the_cpus_result(model):
    run = matches_cpu(model, "require", num_sanity_val_steps=0)
    assert (run.steps, run.report.notes, run.warnings) == ((4, 0), [], [])


@pytest.mark.xla
def test_a_kept_view_of_assigned_data_is_refused():
    class Keeping(Short):
        def build(self):
            self.register_buffer("codes", torch.eye(4))
            return super().build()

        def loss(self, batch):
            self.codes.data = self.codes + batch[0][:4, :4]
            self.seen.append(self.codes.T)
            return super().loss(batch)

    with pytest.raises(RuntimeError, match="keeps a view"):
        fit(Keeping, "require")


@pytest.mark.xla
@pytest.mark.parametrize("source", [torch.clone, torch.Tensor.float, lambda x: x[:]])
def test_a_new_leaf_that_outlives_the_step_gets_its_gradient(source):
    class Saliency(Short):
        def loss(self, batch):
            self.x = source(batch[0]).requires_grad_()
            return super().loss((self.x, batch[1]))

        def on_after_backward(self):
            self.seen.append(self.x.grad)

    assert matches_cpu(Saliency).steps == (0, 4)


@pytest.mark.xla
def test_the_profilers_labels_for_modules_are_left_out(tmp_path):
    run = matches_cpu(Short, "require", profiler="pytorch", default_root_dir=tmp_path)
    events = run.trainer.profiler.function_events
    assert run.steps == (4, 0) and any(event.name.endswith("XLAStrategy.training_step") for event in events)


@pytest.mark.xla
@pytest.mark.parametrize(("name", "step", "words"), [("bad_scale", 1, "of scale"), ("bad_sample", 3, "its support")])
def test_a_distribution_still_refuses_bad_values(name, step, words, tmp_path):
    def saving():
        return [L.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)]

    with pytest.raises(ValueError, match=f"Normal at {marked_line(Likelihood)} got .*{words}"):
        fit(type("Bad", (Likelihood,), {name: step}), "require", callbacks=saving, enable_checkpointing=True)
    assert sorted(os.listdir(tmp_path)) == [f"step={done + 1}.ckpt" for done in range(step)]


@pytest.mark.xla
@pytest.mark.engine("jax")
def test_reductions_whose_derivatives_in_torch_read_a_value():
    class Reducing(Short):
        def loss(self, batch):
            scores = self.net(batch[0])
            shares = (4 * scores).clamp(0, 1)  # With zeros, and with ties at the top.
            products = shares.cumprod(1).sum() + shares.prod(1).sum() + (shares[0] + 0.5).prod()
            return products + shares.max() - scores.min() + scores.median() + scores[scores > 0].max()

    matches_cpu(Reducing, "require")


@pytest.mark.xla
@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
def test_ctc_with_lengths_in_tensors(engine, precision):
    class Aligning(Short):
        def loss(self, batch):
            scores = self.net(batch[0]).view(4, 2, 4).log_softmax(-1)
            given = scores, batch[1][:4].view(2, 2) % 3 + 1, batch[1][4:6] % 2 + 3, batch[1][6:] % 2 + 1
            self.seen.append(F.ctc_loss(*given, reduction="none").detach())
            return nn.CTCLoss()(*given) + nn.CTCLoss(reduction="none")(*given)[0]

    run = matches_cpu(Aligning, precision=precision, tolerance=2e-5 if precision == "32" else 1e-2)
    assert run.steps == ((4, 0) if engine.name == "jax" else (0, 4))


@pytest.mark.xla
def test_a_gaussian_loss_still_refuses_a_negative_variance():
    class Uncertain(Short):
        least = 0.5

        def loss(self, batch):
            mean, spread = self.net(batch[0]).chunk(2, 1)
            return nn.GaussianNLLLoss()(mean, batch[0][:, :2], spread.square() + self.least)

    matches_cpu(Uncertain, "require")
    with pytest.raises(ValueError, match=r"gaussian_nll_loss at .* got a negative variance"):
        fit(type("Bad", (Uncertain,), {"least": -0.5}), "require")


def captured(function, *args):
    return Captured(function)(*args)


def test_dynamo_leaves_the_checks_of_distributions_on():
    in_new_process("""
        import pytest, torch
        from sparkgap.replay.capture import policy
        from sparkgap.replay.capture.dynamo.method import GuardedMethod
        GuardedMethod(lambda graph, inputs: graph.forward, policy.Policy(), [])
        with pytest.raises(ValueError):
            torch.distributions.Normal(0.0, -1.0)
    """)


class Geometric:
    def __call__(self, probs, validate_args=None):
        return distributions.Geometric(probs, validate_args=validate_args).probs + 1


def test_a_distributions_own_check_is_kept_unless_it_is_turned_off():
    with pytest.raises(ValueError, match="Geometric got a value of probs that is not positive"):
        captured(Geometric(), torch.zeros(2))
    assert captured(Geometric(), torch.zeros(2), False).tolist() == [1, 1]


@pytest.mark.contract
@pytest.mark.parametrize("change", [lambda old, x: old + 1, lambda old, x: x, lambda old, x: float(old)])
def test_a_checkpointed_region_may_leave_no_change(change):
    class Changing:
        def __init__(self):
            self.state = 0

        def region(self, x):
            self.state = change(self.state, x)
            return x.sin()

        def __call__(self, x):
            return checkpoint(self.region, x, use_reentrant=False)

    with pytest.raises(Unreplayable, match="changes a Python object within a checkpointed region"):
        captured(Changing(), torch.ones(2, requires_grad=True))


def written_through_a_view(x):
    mask = torch.ones(2, 2, dtype=torch.bool)
    mask.view(-1)[:2].copy_(x[0] > 0)
    return mask


@pytest.mark.parametrize(
    "mask_for",
    [
        lambda x: x > 0,
        lambda x: torch.rand(2, 2) > 0.5,
        lambda x: torch.ones(1, 2, dtype=torch.bool),
        written_through_a_view,
    ],
)
def test_a_mask_that_may_change_or_does_not_fit_is_not_frozen(mask_for):
    class Selecting:
        def __call__(self, x):
            return x[mask_for(x)]

    with pytest.raises(Unreplayable):
        captured(Selecting(), torch.ones(2, 2))


def written_in_a_region(x):
    count = torch.zeros(())
    checkpoint(lambda x: x + count.add_(x.sum()), x, use_reentrant=False)
    return count


def written_by_batch_norm(x):
    mean = torch.zeros(2)
    F.batch_norm(x, mean, torch.ones(2), training=True)
    return mean


@pytest.mark.parametrize(
    "tensor_for",
    [torch.sum, lambda x: torch.rand(()), written_through_a_view, written_in_a_region, written_by_batch_norm],
)
@pytest.mark.parametrize("read", ["item", "tolist"])
def test_a_read_of_what_may_change_is_not_frozen(tensor_for, read):
    class Reading:
        def __call__(self, x):
            return x * getattr(tensor_for(x).float().sum(), read)()

    with pytest.raises(Unreplayable):
        captured(Reading(), torch.ones(2, 2))


def test_a_layer_that_may_need_the_causal_hint_gets_it():
    class Hinted(nn.TransformerEncoderLayer):
        def forward(self, x, src_mask, src_key_padding_mask, is_causal):
            return x + is_causal

    class Encoding:
        stack = nn.TransformerEncoder(Hinted(2, 1, 2), 1, enable_nested_tensor=False)

        def __call__(self, x, mask):
            return self.stack(x, mask)

    with pytest.raises(Unreplayable, match=r"reads a tensor|`bool`"):
        captured(Encoding(), torch.ones(2, 2), nn.Transformer.generate_square_subsequent_mask(2))


@pytest.mark.parametrize(("folder", "is_users"), [("site-packages", False), ("dist-packages", False), ("app", True)])
def test_any_folder_of_packages_holds_libraries(folder, is_users, tmp_path):
    (path := tmp_path / folder / "cached.py").parent.mkdir()
    path.write_text("import functools\nfactor = functools.lru_cache(lambda: 2)")
    assert locations.is_users(runpy.run_path(str(path))["factor"]) == is_users
    assert locations.innermost([("train.py", 1), (str(path), 2)]) == (f"{path}:2" if is_users else "train.py:1")
