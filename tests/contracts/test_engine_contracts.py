"""The private behaviour on which the engine's keys, checks and guards rest."""

import gc

import pytest
import torch
from harness import in_new_process

from sparkgap.core import torch_private
from sparkgap.engines.torch_xla import living


@pytest.fixture
def runtime():
    from sparkgap.backends.xla import XLABackend

    runtime = XLABackend().start(0)
    with runtime.activated():
        yield runtime


@pytest.mark.xla
@pytest.mark.engine("torch_xla")
def test_text_joins_the_key_of_a_graph(runtime):
    from sparkgap.engines.torch_xla import private

    def compiles(text):
        before = private.graphs.compile_count()
        with private.graphs.adding_to_keys(text):
            private.graphs.wait_for_launches([runtime.upload([torch.ones(3)])[0].sin()])
        return private.graphs.compile_count() - before

    assert [compiles(text) for text in ("one", "other", "one")] == [1, 1, 0]


@pytest.mark.xla
@pytest.mark.engine("torch_xla")
def test_the_users_own_cut_passes_through_ours(runtime):
    from contextlib import nullcontext

    import torch_xla

    from sparkgap.engines.torch_xla import private

    calls, waiting = [], torch.ones(3, device=runtime.device).sin()
    assert private.graphs.has_work(runtime.device)
    with private.graphs.around_cuts(lambda: nullcontext(calls.append(1))):
        torch_xla.sync()
    assert calls == [1] and private.graphs.is_buffer(waiting) and not private.graphs.has_work(runtime.device)


@pytest.mark.xla
@pytest.mark.engine("torch_xla")
def test_a_tensor_without_a_buffer_is_found_behind_others(runtime):
    from sparkgap.engines.torch_xla import private

    empty, (full,) = runtime.placeholder((3,), torch.float32), runtime.upload([torch.ones(3)])
    tensors = (full, full + 1, empty, empty.clone(), full + empty)
    assert [private.graphs.lacks_data([tensor]) for tensor in tensors] == [False, False, True, True, True]


@pytest.mark.xla
@pytest.mark.parametrize("generation", [None, 0, 1, 2])
@pytest.mark.engine("torch_xla")
def test_lazy_tensors_are_found_whatever_the_collector_has_done(runtime, generation):
    living.tensors()
    view = torch.ones(2, 5, device=runtime.device)[0]
    if generation is not None:
        gc.collect(generation)
    found, base = set(map(id, living.tensors())), torch_private.view_base(view)
    assert {id(view), id(base)} <= found
    assert torch_private.is_lazy_base(base) and not torch_private.is_lazy_base(view)
    assert not torch_private.is_lazy(torch_private.lazy_value(view))


@pytest.mark.xla
@pytest.mark.engine("torch_xla")
def test_the_search_leaves_alone_a_host_tensor_that_another_thread_frees():
    in_new_process(
        """
        import torch
        from sparkgap.engines.torch_xla import living

        group = torch.distributed.ProcessGroupGloo(torch.distributed.HashStore(), 0, 1)
        for _ in range(2000):
            group.allgather([[torch.empty(2)]], [torch.ones(2)])
            assert living.tensors() == []
        group.barrier().wait()
        """,
        GLOO_SOCKET_IFNAME="lo",
    )


def test_inference_mode_looks_up_its_guard_at_each_use():
    with torch_private.replacing_inference_mode(lambda _: torch.no_grad()), torch.inference_mode():
        assert not torch.is_inference_mode_enabled() and not torch.is_grad_enabled()


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_a_kernel_of_ours_is_wrapped_without_the_dispatcher():
    with torch_private.scoped_kernels() as library:
        library.impl("cosh", lambda x: x + 1, "AutogradXLA")
        assert torch_private.kernel_in_force("cosh", "AutogradXLA")(None, 1) == 2
