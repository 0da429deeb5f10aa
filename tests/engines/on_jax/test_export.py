"""The programs that a TPU would get. Without libtpu they can be exported for it, but not compiled."""

import models
import pytest
import torch
from harness import loader
from torch.nn import functional as F

from sparkgap.engines.exported import Settings
from sparkgap.plugins.trainer.dry import trace_step

pytestmark = [pytest.mark.xla, pytest.mark.engine("jax")]


@pytest.fixture
def exported(monkeypatch):
    """Gets each program of a step from `jax.export`, which refuses whatever has no stable form on the platform."""
    import jax

    from sparkgap.engines.jax import target

    def spy(function, forms, given, wanted, donated):
        jitted = jax.jit(lambda *values: list(function(*values)), in_shardings=tuple(given), out_shardings=wanted)
        if target.current.platform == "tpu":
            found.append(jax.export.export(jitted, platforms=["tpu"])(*map(target.abstract, forms)))
        return stock(function, forms, given, wanted, donated)

    def export(module, precision, chips):
        step = trace_step(
            module, next(iter(loader())), Settings(precision, "fsdp", None, None, chips, "highest"), False
        )
        assert (len(step.programs), step.report.cpu_operators) == (1, {})
        return max(found, key=lambda each: len(each.in_avals))

    found, stock = [], target.traced
    monkeypatch.setattr(target, "traced", spy)
    return export


@pytest.mark.parametrize("model", [models.MLP, models.CNN, models.Transformer, models.LSTM, models.Decoder])
@pytest.mark.parametrize(("precision", "chips"), [("32-true", 1), ("bf16-mixed", 8)])
def test_the_main_models_export_for_a_tpu(exported, model, precision, chips):
    program = exported(model(), precision, chips)
    assert (program.platforms, program.nr_devices) == (("tpu",), chips)
    assert "f64" not in program.mlir_module()  # A TPU would emulate it.


@pytest.mark.parametrize("chips", [1, 8])
def test_long_attention_exports_with_its_kernel(exported, chips):
    class Attending(models.MLP):
        def loss(self, batch):
            x = self.net(batch[0])[:, None, None] + torch.ones(1, 2048, 1, device=self.device)
            return F.scaled_dot_product_attention(x, x, x, is_causal=True).mean()

    assert "tpu_custom_call" in exported(Attending(), "32-true", chips).mlir_module()
