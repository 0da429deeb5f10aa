"""What only libtpu can show. `make test-tpu-compiler` collects this file."""

import models
import pytest

pytestmark = [pytest.mark.xla, pytest.mark.xdist_group("preflight")]


@pytest.mark.parametrize("model", [models.MLP, models.CNN, models.Transformer])
@pytest.mark.parametrize("chip", ["v5e", "v6e"])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(("count", "sharding"), [(1, "data"), (8, "fsdp")])
def test_the_parity_suites_models_compile(judge, model, chip, precision, count, sharding):
    result = judge(model(), f"{chip}-{count}", precision, sharding)
    assert (result.fits, result.fallbacks, result.notes, result.cpu_operators) == (True, [], [], [])
    assert result.flops > 0 and result.global_batch_size == 8 * count
