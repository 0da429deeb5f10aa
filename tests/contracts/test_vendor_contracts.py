"""The private names behind replay through a vendor's compiler, its reduction, and FSDP."""

from contextlib import contextmanager

import lightning as L
import pytest
import torch
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.wrappers import _FabricModule
from torch import fx, nn

from sparkgap.core import torch_private, torch_tracing
from sparkgap.plugins.private import profilers, wrappers


def test_a_callback_follows_the_whole_backward_pass():
    first, second, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    product = first * second
    product.register_hook(lambda _: torch_private.after_backward(lambda: seen.extend([first.grad, second.grad])))
    product.backward()
    assert seen == [1, 1]


def test_names_that_ddp_ignores_are_kept_where_it_looks():
    module = nn.Linear(1, 1)
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["bias"])
    torch_private.ignore_in_ddp(module, ["weight"])
    assert torch_private.ignored_by_ddp(module) == {"bias", "weight"}


def test_a_buffers_place_and_a_view_are_known():
    module = nn.Sequential(nn.BatchNorm1d(2))
    owner, key = torch_private.place_of_buffer(module, "0.running_mean")
    owner[key] = values = torch.ones(2)
    assert module[0].running_mean is values and torch_private.is_view(values[:1]) and not torch_private.is_view(values)


def test_hooks_for_all_modules_can_be_held_off():
    with nn.modules.module.register_module_forward_hook(lambda *_: 2):
        with torch_private.without_global_hooks():
            assert nn.Identity()(1) == 1 and not torch_private.has_global_hooks()
        assert nn.Identity()(1) == 2 and torch_private.has_global_hooks()


def test_tensors_without_data_refuse_what_needs_values():
    real = torch.ones(2)
    with torch_tracing.without_data():
        empty = torch.ones(2)
        assert torch_tracing.has_data(real) and not torch_tracing.has_data(empty)
        for operation in (empty.nonzero, empty.sum().item):
            with pytest.raises(torch_tracing.NEEDS_VALUES):
                operation()
        with torch_tracing.outside_modes():
            assert torch_tracing.has_data(real + 1)


def test_a_backend_compiles_a_graph_without_dynamo_and_leaves_the_examples_alone():
    example, given = torch.zeros(2), torch.ones(2)
    module = fx.symbolic_trace(lambda x: (x.add_(1) * 2,))
    (result,) = torch_tracing.compile_graph("aot_eager", module, [example])(given)
    assert (example.tolist(), given.tolist(), result.tolist()) == ([0, 0], [2, 2], [4, 4])


def test_no_backward_sync_enters_our_block():
    @contextmanager
    def block(module):
        entered.append(module)
        yield

    fabric, net, entered = L.Fabric(accelerator="cpu", strategy=DDPStrategy(), devices=2), nn.Linear(1, 1), []
    wrapper = _FabricModule(net, fabric.strategy)
    with wrappers.blocking_sync_with(fabric.strategy, block):
        for enabled in (True, False):
            with fabric.no_backward_sync(wrapper, enabled):
                assert entered == [net]
    assert wrappers.precision_and_module(wrapper) == (fabric.strategy.precision, net)


def test_added_options_reach_torchs_profiler_and_the_users_own_stay(tmp_path):
    profiler = L.pytorch.profilers.PyTorchProfiler(tmp_path, with_flops=False, schedule=None)
    options = {"activities": [torch.profiler.ProfilerActivity.CPU], "record_shapes": True, "with_flops": True}
    profilers.extend(profiler, options)
    with profiler.profile("work"):
        assert profiler.profiler.record_shapes and not profiler.profiler.with_flops
