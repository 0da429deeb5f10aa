"""Importing torch_xla changes torch for the whole process. Loading the engine undoes that."""

import math

import pytest
import torch
from harness import assert_same, in_new_process
from torch import nn

pytestmark = [pytest.mark.xla, pytest.mark.engine("torch_xla")]

SNAPSHOT = """
    import logging, torch, torch._dynamo, torch._functorch.config
    from torch import nn
    from sparkgap.engines.torch_xla import loader

    def snapshot():
        modules = (torch, nn, nn.functional, nn.init, nn.utils, torch.optim, torch.distributed, torch.Tensor, nn.Module)
        found = {(m.__name__, name): value for m in modules for name, value in vars(m).items() if callable(value)}
        for config in (torch._dynamo.config, torch._functorch.config):
            found |= {(config.__name__, name): repr(value) for name, value in config.get_config_copy().items()}
        return found

    def changed():
        now = snapshot()
        return {name for (owner, name), value in before.items() if now[owner, name] != value}
"""


def test_loading_leaves_torch_as_it_was():
    in_new_process(f"""{SNAPSHOT}
    torch._dynamo.config.specialize_float = True
    before = snapshot()
    loader.load()
    assert changed() == {{"new_group"}} and not logging.root.handlers, changed()
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    assert torch.distributed.new_group([0], group_desc="mine").group_desc == "mine"
    """)


def test_an_earlier_import_is_undone_also_for_what_was_made_since():
    in_new_process(f"""{SNAPSHOT}
    before = snapshot()
    import torch_xla
    assert changed() == {{"GRU", "clip_grad_norm_", "new_group", "automatic_dynamic_shapes", "specialize_float"}}
    from torch.nn import GRU
    from torch.nn.utils import clip_grad_norm_
    early = GRU(2, 3)
    loader.load()
    assert changed() == {{"new_group"}}, changed()

    packed = nn.utils.rnn.pack_sequence([torch.ones(3, 2), torch.ones(1, 2)])
    assert GRU(2, 3, bidirectional=True)(packed)[0].data.shape == (4, 6)
    (early(packed)[1].sum() + early.bias_hh_l0.sum() * torch.nan).backward()
    clip_grad_norm_(early.parameters(), 1.0)
    assert early.weight_ih_l0.grad.isnan().all()
    """)


@pytest.mark.parametrize("order", [2.0, 1.0, math.inf])
@pytest.mark.parametrize("odd", [0.0, 100.0, math.nan, math.inf])
def test_torchs_clipping_has_the_cpus_result(same_on_both, odd, order):
    def clipped(device):
        parameters = [nn.Parameter(torch.zeros(3, device=device)) for _ in range(2)]
        for parameter, values in zip(parameters, ([0.1, -0.2, 0.3], [0.2, odd, 0.1]), strict=True):
            parameter.grad = torch.tensor(values).to(device)
        norm = nn.utils.clip_grad_norm_(parameters, 1.0, order)
        return torch.cat([norm[None], *(parameter.grad for parameter in parameters)])

    assert_same(clipped("xla"), clipped("cpu"), 1e-6)


def test_a_backend_that_started_too_early_to_keep_nan_is_reported():
    code = """
        import torch, torch_xla
        from sparkgap.engines.torch_xla import loader
        assert not torch.tensor([torch.nan] * 8).to("xla").clamp(max=1).cpu().isnan().any()
        loader.load()
    """
    assert "will turn NaN into numbers" in in_new_process(code, XLA_FLAGS=None).stderr
