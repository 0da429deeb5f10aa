"""Clipping outside a step's own program."""

import gc

import lightning as L
import pytest
import torch
from harness import Counts, InPieces, Net, Operators, assert_same, matches_cpu
from plugins.test_fabric import on_xla  # noqa: F401
from torch.nn.utils import clip_grad, clip_grad_norm_

pytestmark = pytest.mark.xla
TRACED = {"linalg_vector_norm", "_foreach_norm", "clamp_", "_foreach_clamp_min_"}


class Scheduled(Net):
    def __init__(self, algorithm):
        super().__init__()
        self.algorithm = algorithm

    def configure_gradient_clipping(self, optimizer, **_):
        self.clip_gradients(optimizer, [0.01, 1, 0.02, 100.0, 0.03, 0.1][self.global_step], self.algorithm)
        self.seen.append([parameter.grad.cpu().clone() for parameter in self.parameters()])


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_a_limit_that_changes_compiles_nothing(algorithm):
    counts, operators = Counts(), Operators(from_batch=3)
    matches_cpu(lambda: Scheduled(algorithm), callbacks=lambda: [counts, operators], limit_train_batches=6)
    assert counts.per_step("compiles")[-3:] == [0, 0, 0]
    assert not operators.names & TRACED


@pytest.mark.parametrize(("accumulated", "hooks"), [(2, []), (1, [InPieces()])], ids=["accumulation", "pieces"])
def test_the_trainers_clipping_is_not_traced(accumulated, hooks):
    operators, flags = Operators(from_batch=4), {"gradient_clip_val": 0.1, "limit_train_batches": 6}
    matches_cpu(Net, callbacks=lambda: [operators, *hooks], accumulate_grad_batches=accumulated, **flags)
    assert not operators.names & TRACED


class InHook(Net):
    def on_before_optimizer_step(self, optimizer):
        self.clip()

    def clip(self):
        self.seen.append(clip_grad_norm_(self.parameters(), 0.3))
        torch.nn.utils.clip_grad_value_(self.net[0].weight, 0.01)


class ByHand(Net):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        InHook.clip(self)
        self.optimizers().step()


@pytest.mark.parametrize("module", [InHook, ByHand])
def test_torchs_own_clipping_is_not_traced_and_is_restored(module):
    before, operators = (dict(vars(clip_grad)), torch.nn.utils.clip_grad_value_), Operators(from_batch=4)
    run = matches_cpu(module, callbacks=lambda: [operators], limit_train_batches=6)
    assert (operators.names & TRACED, run.warnings, run.report.notes) == (set(), [], [])
    assert (vars(clip_grad), torch.nn.utils.clip_grad_value_) == before


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_run_that_nobody_ends_is_collected_quietly(runtime):
    from sparkgap.replay.clipper import Clipper

    before, cycle = torch.nn.utils.clip_grad_value_, [Clipper(runtime, None).installed()]
    cycle.append(cycle)
    cycle[0].__enter__()
    del cycle
    gc.collect()
    assert torch.nn.utils.clip_grad_value_ is before


def mixed(grads):
    return [grads[0].bfloat16(), grads[1], None]


@pytest.mark.parametrize(
    ("arrange", "options"),
    [
        (list, {"max_norm": 0.5}),
        (list, {"max_norm": float("inf")}),
        (list, {"max_norm": 0.5, "norm_type": 1}),
        (list, {"max_norm": torch.tensor(0.5)}),
        (list, {"clip_val": 0.5}),
        (mixed, {"clip_val": 0.3}),
        (lambda grads: [grad.bfloat16() for grad in grads], {"max_norm": 0.3}),
        (mixed, {"max_norm": 0.5}),
        (lambda grads: [grads[0], grads[0], grads[1]], {"max_norm": 0.5}),
        (lambda grads: [grad.double() * 1e30 for grad in grads], {"max_norm": 0.5}),
        (lambda grads: [grads[0], grads[1] * torch.inf, None], {"max_norm": 0.5}),
        (lambda _: [None] * 3, {"max_norm": 0.5}),
    ],
    ids=[
        "norm",
        "no limit",
        "1-norm",
        "tensor",
        "value",
        "value of dtypes",
        "bfloat16",
        "dtypes",
        "shared",
        "double",
        "infinite",
        "none",
    ],
)
def test_fabric_clips_as_on_the_cpu(on_xla, arrange, options):  # noqa: F811
    def journey(fabric):
        values = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
        grads = arrange([fabric.to_device(row.clone()) for row in values])
        dtypes = [torch.float32 if grad is None else grad.dtype for grad in grads]
        model = torch.nn.ParameterList(torch.zeros(4, dtype=dtype) for dtype in dtypes)
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters()))
        for parameter, grad in zip(model.parameters(), grads, strict=True):
            parameter.grad = grad
        try:
            return fabric.clip_gradients(model, optimizer, **options), grads
        except RuntimeError as error:
            return str(error), grads

    assert_same(journey(on_xla()), journey(L.Fabric(accelerator="cpu")), 1e-6)
