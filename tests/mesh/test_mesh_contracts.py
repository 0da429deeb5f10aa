"""The behaviour of the private names of torch_xla that only SPMD mode uses."""

import pytest
import torch
from harness import Counts

import sparkgap

pytestmark = [pytest.mark.xla, pytest.mark.engine("torch_xla")]
ROWS = torch.arange(30.0).view(5, 6)


@pytest.fixture
def runtime():
    strategy = sparkgap.XLAStrategy(mesh={"data": 2, "model": 2})
    yield strategy._start().engine
    strategy._stop()


@pytest.mark.parametrize("spec", [(("data",), ()), (("data",), ("model",)), (("model", "data"), ()), ((), ())])
def test_shards_that_do_not_divide_come_back_whole_without_a_compile(runtime, spec):
    (tensor,), before = runtime.upload([ROWS], [spec]), Counts.now()["compiles"]
    assert runtime.is_whole(tensor) == (not any(spec))
    assert torch.equal(runtime.download([tensor])[0], ROWS) and torch.equal(tensor.cpu(), ROWS)
    assert Counts.now()["compiles"] == before


def test_a_program_takes_inputs_in_any_layout_and_one_buffer_twice(runtime):
    by_data, by_model, other = runtime.upload([ROWS, ROWS, -ROWS], [(("data",), ()), (("model",), ()), ((), ())])
    program = runtime.compile(lambda tensors: [tensors[0] * 3 + tensors[1]], [by_data, by_data])
    assert torch.equal(program([by_model, other])[0].cpu(), 2 * ROWS)
    assert torch.equal(by_model.cpu(), ROWS)
