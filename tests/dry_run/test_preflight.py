"""These run on a stand-in for libtpu, and on libtpu itself under `--tpu-compiler`."""

import copy
import json
import os
import sys
from pathlib import Path

import lightning as L
import models
import pytest
import torch
from harness import Net, assert_same, fit, loader, marked_line, python
from torch import nn
from torch.nn import functional as F

import sparkgap
from sparkgap.cli import main
from sparkgap.dry_run import chips, worker
from sparkgap.dry_run.session import Question

pytestmark = [pytest.mark.xla, pytest.mark.xdist_group("preflight")]
BATCH = next(iter(loader()))
GIB = 2**30


class Wide(Net):
    def __init__(self, width=2048, layers=2):
        self.sizes = [16, *[width] * layers, 4]
        super().__init__()

    def build(self):
        pairs = zip(self.sizes, self.sizes[1:], strict=False)
        return nn.Sequential(*(layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())))


def on_meta(*args):
    with torch.device("meta"):
        return Wide(*args)


@pytest.mark.parametrize("model", [models.MLP, models.CNN, models.Transformer])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(("count", "sharding"), [(1, "data"), (8, "fsdp")])
def test_the_parity_suites_models_are_traced_and_laid_out(judge, model, precision, count, sharding):
    result = judge(model(), f"v5e-{count}", precision, sharding)
    assert (result.fits, result.fallbacks, result.notes, result.cpu_operators) == (True, [], [], [])
    assert result.flops > 0 and result.global_batch_size == 8 * count


def test_the_repaired_operators_compile(judge):
    result = judge(models.Decoder(), "v5e-8", "bf16-mixed", "fsdp")
    assert (result.fits, result.fallbacks, result.notes, result.cpu_operators) == (True, [], [], [])


def test_memory_and_flops_agree_with_arithmetic(judge):
    module, batch = on_meta(4096, 3), (torch.ones(1024, 16), torch.zeros(1024, dtype=torch.long))
    weights = sum(parameter.numel() for parameter in module.parameters())
    result = judge(module, "v5e-1", "bf16-mixed", batch=batch)
    assert (result.parameter_bytes, result.optimizer_bytes) == (4 * weights, 8 * weights)
    assert result.aliased_bytes == pytest.approx(12 * weights, rel=0.02)
    assert 16 * weights <= result.hbm_bytes <= 16 * weights + 0.2 * GIB
    assert result.flops == pytest.approx(6 * 1024 * weights, rel=0.05)
    assert result.min_step_seconds == pytest.approx(max(result.flops / 197e12, 28 * weights / 819e9), rel=0.05)
    assert result.hbm_limit_bytes == 15.75 * GIB and all(parameter.is_meta for parameter in module.parameters())


def test_an_oversized_model_does_not_fit_until_it_is_sharded(judge):
    module = on_meta(16384, 6)  # 1.3 billion weights
    whole = judge(module, "v5litepod-8")
    assert not whole.fits and whole.excess_bytes == whole.hbm_bytes - whole.hbm_limit_bytes > 2 * GIB
    assert "too big" in str(whole) and "To fit v5e-8: pass sharding='fsdp'." in str(whole)
    sharded = judge(module, "v5e-8", sharding="fsdp")
    assert sharded.fits and sharded.hbm_bytes < whole.hbm_bytes / 3
    assert sharded.parameter_bytes == pytest.approx(whole.parameter_bytes / 8, rel=0.01)
    assert not judge(on_meta(131072, 2), "v5e-1").fits  # One tensor is larger than the chip.


def test_rules_split_batches_and_chips_with_two_cores(judge):
    layout = {"mesh": {"data": 2, "model": 2}, "rules": {"net.2.weight": ("model", None)}, "split_batches": True}
    for tpu, limit in (("v4-8", 30.75), ("v5p-8", 95.74)):
        result = judge(on_meta(), tpu, **layout)
        assert (result.fits, result.chips, result.global_batch_size) == (True, 4, 8)
        assert result.parameter_bytes == pytest.approx(2048**2 * 2, rel=0.03)
        assert result.hbm_limit_bytes / GIB == pytest.approx(limit)
    with pytest.raises(ValueError, match="'head' matches no parameter"):
        judge(on_meta(), "v5e-4", mesh=layout["mesh"], rules={"head": ("model",)})


class Reading(Wide):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.seen.append(loss.item() > 1)  # here
        return loss


class Falling(Net):
    def loss(self, batch):
        return super().loss(batch) + torch.special.bessel_j0(batch[0]).mean()


class OwnRMSprop(torch.optim.RMSprop):
    def step(self, closure):
        return super().step(closure)


class Other(Wide):
    def configure_optimizers(self):
        return OwnRMSprop(self.parameters())


def test_what_would_be_slow_is_listed(judge):
    with torch.device("meta"):
        reading, other = Reading(), Other()
    plain, result = judge(on_meta(), "v5e-8", sharding="fsdp"), judge(reading, "v5e-8", sharding="fsdp")
    assert [fallback.location for fallback in result.fallbacks] == [marked_line(Reading)]
    assert result.aliased_bytes == pytest.approx(plain.aliased_bytes, rel=0.1)
    assert result.flops == pytest.approx(plain.flops, rel=0.2)
    result = judge(other)
    assert "OwnRMSprop" in result.notes[0].reason and result.optimizer_bytes == result.parameter_bytes
    assert result.aliased_bytes >= 2 * 0.99 * result.parameter_bytes
    result = judge(Falling())
    assert result.fits and "bessel_j0" in result.cpu_operators[0] and "Runs on the CPU" in str(result)
    assert "manual optimization" in judge(models.GAN()).fallbacks[0].reason


def test_the_search_ends_between_a_size_that_fits_and_one_that_does_not(session):
    class Hungry(Net):
        def loss(self, batch):
            return F.cross_entropy(self.net(batch[0][:, 0, :16]), batch[1]) + batch[0].mean()

    tried = {}
    session.load(Hungry(), (torch.zeros(()).expand(2, 2**15, 2**13), torch.zeros(2, dtype=torch.long)))
    result = session.search(Question(), lambda result: tried.update({result.batch_size: result.fits}))
    assert (result.max_batch_size, result.batch_size, tried[15], tried[16]) == (15, 15, True, False)


@pytest.mark.parametrize(
    ("message", "used", "temporaries"),
    [
        ("Ran out of memory in memory space hbm. Used 19.50G of 15.75G hbm.\n  program   768.00M", 19.5, 0.75),
        ("Ran out of memory in memory space hbm. Used 1.25T of 15.75G hbm.", 1280, 0),
        (f"Allocation (size={64 * GIB}) would exceed memory (size={16 * GIB}) :: [space=hbm, size=0x1]", 64, 64),
    ],
)
def test_the_compilers_refusal_gives_the_figures(judge, stand_in, message, used, temporaries):
    stand_in(STAND_IN_ERROR=f"RESOURCE_EXHAUSTED: {message}")
    result = judge(Net())
    assert (result.fits, result.flops, result.aliased_bytes, result.min_step_seconds) == (False, None, None, None)
    assert (result.hbm_bytes / GIB, result.temporary_bytes / GIB) == pytest.approx((used, temporaries), abs=1e-3)


def test_another_error_of_the_compiler_is_no_verdict(judge, stand_in):
    stand_in(STAND_IN_ERROR="RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem. Used 40.00M of 32.00M vmem.")
    with pytest.raises(worker.WorkerError, match="memory space vmem"):
        judge(Net())


def test_devices_that_are_not_tpus_give_no_verdict(judge, stand_in):
    stand_in(STAND_IN_PLATFORM="cpu")
    with pytest.raises(RuntimeError, match="describes v5e-1 with 'cpu' devices, whose compiler cannot speak for a TPU"):
        judge(Net())


def test_the_call_changes_nothing_and_a_fit_may_follow():
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return loader(shuffle=True)

    module = Net()
    before = copy.deepcopy(module.state_dict()), torch.get_rng_state(), dict(os.environ), "jax" in sys.modules
    result = sparkgap.preflight(module, Data(), tpu="v6e-4")
    assert_same((module.state_dict(), torch.get_rng_state(), dict(os.environ), "jax" in sys.modules), before)
    assert result.fits and json.loads(result.to_json())["global_batch_size"] == 32
    assert fit(lambda: module).steps == (12, 0)


SCRIPT = """
import pytorch_lightning as L, torch
from torch.nn import functional as F

WIDTH = 40000

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(WIDTH, WIDTH, device="meta")
    def training_step(self, batch):
        return F.gelu(self.layer(batch["x"])).sum() / WIDTH
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

def build():
    print("noise")
    return Model(), {"x": torch.ones(2, WIDTH), "names": ["a", "b"]}

def broken():
    raise KeyError("own")
"""


def test_the_command_compares_slices():
    Path("train.py").write_text(SCRIPT)
    options = ("--tpu", "v5e-1", "--tpu", "v6e-1", "--json")
    ended = python("-m", "sparkgap", "preflight", "train.py:build", *options, check=False, XLA_FLAGS=None)
    assert ended.returncode == 1, ended.stderr
    found = [(row["tpu"], row["fits"], row["fallbacks"]) for row in json.loads(ended.stdout)]
    assert found == [("v5e-1", False, []), ("v6e-1", True, [])]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.py:build", "--tpu", "v4-4"], "tpu='v4-4' is not known. Choose from v4-8, v4-16"),
        (["train.py:build", "--precision", "16-mixed"], "The nearest is 'bf16-mixed'"),
        (["train.py:build", "--mesh", "data=2"], "is not JSON"),
        (["train.py:build", "--mesh", '{"data": 2}'], "has 2 places, but there are 1 devices"),
        (["train.py:build", "--timeout", "0.01"], "took more than timeout=0.01 s"),
        (["train.py"], "Write it like train.py:build"),
        (["train.py:make"], "has no function 'make'"),
        (["train.py:broken"], "failed with KeyError('own')"),
    ],
)
def test_an_error_exits_with_2(capsys, monkeypatch, arguments, message):
    Path("train.py").write_text(SCRIPT)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    assert main(["preflight", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_without_the_extra_the_error_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    with pytest.raises(ModuleNotFoundError, match=r"needs libtpu.*sparkgap\[preflight\]"):
        sparkgap.preflight(Net(), BATCH)
    assert main(["preflight", "train.py:build"]) == 2
    assert "needs libtpu" in capsys.readouterr().err


def test_the_children_are_kept_from_chips_and_the_metadata_host(monkeypatch):
    for name, value in {"PJRT_DEVICE": "TPU", "JAX_PLATFORMS": "tpu", "TPU_WORKER_HOSTNAMES": "a,b"}.items():
        monkeypatch.setenv(name, value)
    child = worker.Worker("os", "asking", {})
    names = ("PJRT_DEVICE", "JAX_PLATFORMS", "TPU_WORKER_HOSTNAMES", "TPU_SKIP_MDS_QUERY")
    assert [child.call(60, "getenv", name) for name in names] == ["CPU", "cpu", "localhost", "1"]
    with pytest.raises(worker.WorkerError, match="ended with code 3"):
        child.call(60, "_exit", 3)


def test_names_count_chips_or_cores():
    sizes = {
        name: (chips.named(name).chips, chips.named(name).hosts) for name in ("v5litepod-8", "V6e-64", "v4-8", "v5p-16")
    }
    assert list(sizes.values()) == [(8, 1), (64, 16), (4, 1), (8, 2)]
