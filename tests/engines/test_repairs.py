"""The operators that torch_xla gets wrong give the CPU's values, gradients, shapes and dtypes."""

import math
import random
from functools import partial

import pytest
import torch
from engine_kits import DEVICE
from harness import Net, marked_line, matches_cpu
from torch.nn import functional as F

pytestmark = pytest.mark.xla


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    "activate",
    [F.elu, partial(F.elu, alpha=0.3), F.selu, F.celu, partial(F.celu, alpha=2.0), F.relu6, F.hardtanh],
)
def test_activations_also_at_their_kinks(same_on_both, activate, inplace):
    same_on_both(lambda x: activate(3 * x, inplace=inplace), [40])
    same_on_both(lambda x: activate((3 * x.detach()).round() + (x - x.detach()), inplace=inplace), [40])


def test_elu_has_second_derivatives(same_on_both):
    same_on_both(lambda x: torch.autograd.grad(F.elu(x).sin().sum(), x, create_graph=True)[0], [20])


def test_pixel_shuffles_do_not_share_a_program(same_on_both):
    for factor in (1, 2, 4):
        same_on_both(partial(F.pixel_shuffle, upscale_factor=factor), [2, 16, 3, 2])
    same_on_both(partial(F.pixel_shuffle, upscale_factor=2), [8, 3, 2])
    with pytest.raises(
        RuntimeError, match=r"6 channels by the square of the factor 2|size\(-3\)=6 is not divisible by 4"
    ):
        F.pixel_shuffle(torch.zeros(1, 6, 2, 2, device=DEVICE), 2)


@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize(
    "reduce",
    [
        *(torch.amax, torch.amin, torch.sum, torch.mean, torch.linalg.vector_norm),
        # The CPU's own gradients of these are not finite.
        lambda x, **options: torch.stack([x.detach().var(**options), x.detach().std(**options)]),
        lambda x, **options: torch.stack(torch.var_mean(x.detach(), **options)),
        lambda x, **options: torch.stack(torch.std_mean(x.detach(), **options)),
    ],
)
def test_no_dimension_means_all(same_on_both, reduce, keepdim):
    same_on_both(partial(reduce, dim=(), keepdim=keepdim), [3, 4])


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(1,), (40, 3), (2000,)])
def test_both_extremes_are_found_on_the_device(runtime, dtype, shape):
    def extremes(x):
        return [*x.aminmax(), *x.aminmax(keepdim=True), *x.aminmax(dim=-1)]

    x = torch.randint(1, 99, shape).to(dtype)
    odd = [math.nan, -math.inf] if x.is_floating_point() else []
    for each in (x, *(x.index_fill(0, torch.tensor(-1), value) for value in odd)):
        found = [extreme.cpu() for extreme in extremes(each.to(DEVICE))]
        torch.testing.assert_close(found, extremes(each), equal_nan=True, rtol=0, atol=0)
    assert not runtime.new_cpu_operators()


@pytest.mark.parametrize("p", [math.inf, -math.inf, 3])
@pytest.mark.parametrize("options", [{}, {"dim": 1}, {"dim": -2, "keepdim": True}, {"dtype": torch.float64}])
def test_norms(same_on_both, p, options):
    same_on_both(lambda x: x.norm(p, **options).float(), [3, 4])


@pytest.mark.parametrize("dim", [None, 0, (0, -1), ()])
def test_counts_are_integers(same_on_both, dim):
    same_on_both(lambda x: torch.count_nonzero(x > 0, dim), [5, 4, 3])


@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b: torch.where(a > 0, a, b),
        lambda a, b: a % b,
        lambda a, b: (a > 0) | (4 * b).long(),
        lambda a, b: a.int() & 6,
        lambda a, b: (a > 0) ^ True,
        lambda a, b: a % 2.5,
        lambda a, b: a.clamp(min=0.5),
        lambda a, b: a.clamp(-1.5, 2),
        lambda a, b: a.clamp(max=b),
        lambda a, b: a.clamp_min(b[0]),
        lambda a, b: torch.maximum(a, b[0]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.int32, torch.bfloat16])
def test_mixed_dtypes_are_promoted(same_on_both, combine, dtype):
    same_on_both(lambda a, b: combine((4 * a.detach()).round().to(dtype), b.detach().abs() + 1), [9], [9])


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32])
@pytest.mark.parametrize("accumulate", [torch.cumsum, torch.cumprod, partial(torch.cumsum, dtype=torch.float32)])
def test_running_totals_are_wide(same_on_both, accumulate, dtype):
    same_on_both(lambda x: accumulate(((x > -1) * 100).to(dtype), 1), [3, 6])


@pytest.mark.parametrize(
    "change",
    [
        lambda a, b: a.cumsum_(0),
        lambda a, b: a.cumprod_(0),
        lambda a, b: a.clamp_(1, 3),
        lambda a, b: a.clamp_(max=b.long()),
        lambda a, b: a.remainder_(3),
        lambda a, b: a.remainder_(b.long()),
        lambda a, b: a.long().bitwise_and_(b.int()),
        lambda a, b: a.short().bitwise_or_(b.long()),
    ],
)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.bfloat16])
def test_an_operation_in_place_keeps_the_dtype(same_on_both, change, dtype):
    same_on_both(lambda a, b: change((a.detach().abs() * 3 + 1).round().to(dtype), b.detach().abs() + 2), [4], [4])


@pytest.mark.parametrize("place", [(), (1,), (-2, 0, 1), (1, -3, -2), (1, 1, 0), (0, 1, 2)])
def test_diagonals(same_on_both, place):
    def doubled(x):
        y = x + 1
        y.diagonal(*place).mul_(2)
        return y

    same_on_both(lambda x: x.diagonal(*place), [4, 5, 6])
    same_on_both(doubled, [4, 5, 6])


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_the_loss_of_one_sample(same_on_both, reduction):
    same_on_both(lambda x: F.cross_entropy(x, torch.tensor(2, device=x.device), reduction=reduction), [4])


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (partial(F.max_pool2d, kernel_size=2, stride=1, dilation=(1, 2)), [2, 2, 6, 6]),
        (partial(F.max_pool3d, kernel_size=2, stride=1, dilation=2), [1, 2, 4, 4, 4]),
        (partial(F.avg_pool2d, kernel_size=3, padding=1, count_include_pad=False, divisor_override=2), [2, 2, 6, 6]),
        (partial(F.avg_pool3d, kernel_size=2, padding=1, count_include_pad=False, divisor_override=3), [1, 2, 4, 4, 4]),
        (partial(F.pdist, p=math.inf), [4, 3]),
        (partial(F.pdist, p=0), [4, 3]),
        (torch.linalg.svdvals, [2, 4, 4]),
        (lambda x: torch.svd(x).S, [2, 4, 3]),
        (partial(torch.linalg.matrix_norm, ord="nuc"), [4, 4, 4]),
    ],
)
def test_rare_cases_that_need_the_host(same_on_both, function, shape):
    same_on_both(function, shape)


def test_a_step_that_needs_the_host_for_one_says_where():
    class Scaling(Net):
        def loss(self, batch):
            logits = self.net(batch[0]) * torch.linalg.svdvals(batch[0])[0]  # here
            return F.cross_entropy(logits, batch[1])

    (fallback,) = matches_cpu(Scaling).report.fallbacks
    assert fallback.location == marked_line(Scaling)
    assert "needs the host" in fallback.reason


@pytest.mark.parametrize("seed", range(20))
def test_resizing(same_on_both, seed):
    rng = random.Random(seed)
    options = rng.choice([{"mode": "nearest"}, {"mode": "bilinear"}, {"mode": "bilinear", "align_corners": True}])
    if seed % 3:
        options["scale_factor"] = [rng.choice([0.6, 1, 1.7, 2, 3]) for _ in range(2)]
    else:
        options["size"] = [rng.randint(1, 12) for _ in range(2)]
    same_on_both(partial(F.interpolate, **options), [2, 3, rng.randint(2, 7), rng.randint(2, 7)])


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_resizing_bytes(same_on_both, mode):
    same_on_both(lambda x: F.interpolate((x > 0).to(torch.uint8) * 200, scale_factor=1.7, mode=mode), [1, 3, 4, 4])
