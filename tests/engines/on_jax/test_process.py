"""What the engine leaves alone, and what it says where it cannot."""

import pytest
from harness import Net, in_new_process, loader, matches_cpu

pytestmark = [pytest.mark.xla, pytest.mark.engine("jax")]


def test_the_users_own_jax_code_and_cpu_training_are_left_alone():
    in_new_process("""
        import os, signal, jax, numpy, torch
        from jax import numpy as jnp
        jax.config.update("jax_numpy_rank_promotion", "raise")
        jax.config.update("jax_default_matmul_precision", "bfloat16")
        jax.config.update("jax_default_prng_impl", "rbg")
        from harness import Net, assert_same, fit, matches_cpu

        def state():
            settings = dict(jax.config.values), dict(os.environ), signal.getsignal(signal.SIGTERM)
            own = str(jnp.asarray(numpy.ones(2)).dtype), float(jax.random.normal(jax.random.key(0)))
            return settings, own, torch.autograd.is_multithreading_enabled(), torch.accelerator.is_available()

        class Mixed(Net):
            def on_train_batch_end(self, *_):
                self.seen.append(state()[1])

        on_cpu, before = fit(Net, "cpu").observed(), state()
        for replay in (True, False):
            assert set(matches_cpu(Mixed, replay, limit_train_batches=3).module.seen) == {before[1]}
        assert state() == before
        assert_same(fit(Net, "cpu").observed(), on_cpu)
    """)


@pytest.mark.parametrize("options", [{"num_workers": 1}, {"pin_memory": True}, {"num_workers": 1, "pin_memory": True}])
def test_data_loaders_may_fork_and_ask_for_pinned_memory(options):
    class Loading(Net):
        def train_dataloader(self):
            return loader(3, **options)

    assert matches_cpu(Loading, max_epochs=2).steps == (6, 0)


def test_another_added_device_is_named_and_keeps_the_chips():
    in_new_process("""
        import engine_kits, pytest, sparkgap, torch
        torch.utils.rename_privateuse1_backend("tpu")
        with pytest.raises(RuntimeError, match="'tpu' has taken it.*TORCH_DEVICE_BACKEND_AUTOLOAD=0"):
            sparkgap.SingleDeviceXLAStrategy()
        engine_kits.KITS["jax"].attach(pytest.MonkeyPatch(), 4, "v4-8")
        assert not sparkgap.TPUAccelerator.is_available() and not sparkgap.XLAAccelerator.is_available()
    """)


def test_a_gpu_stays_lightnings_and_the_loss_of_cuda_is_announced():
    in_new_process(
        """
        import pytest, sparkgap, torch
        from sparkgap.core import torch_device

        torch.cuda.is_available = lambda: True
        assert sparkgap.XLAAccelerator.auto_device_count() == 2 and sparkgap.auto_strategy() == "auto"
        assert torch_device.taken_by() is None
        with pytest.warns(UserWarning, match="backward pass on 'cuda' tensors fails"):
            sparkgap.SingleDeviceXLAStrategy()
        """,
        PJRT_DEVICE="CUDA",
        CUDA_VISIBLE_DEVICES="0,1",
    )


def test_no_host_is_looked_up_without_a_chip():
    in_new_process(
        """
        import os, socket
        asked = []

        def intercept(*args, **kwargs):
            asked.append(args)
            raise OSError("intercepted")

        socket.getaddrinfo = socket.create_connection = socket.gethostbyname = intercept
        import harness, sparkgap

        sparkgap.register()
        harness.fit(harness.Net, strategy=sparkgap.XLAStrategy(), limit_train_batches=1)
        assert not sparkgap.TPUAccelerator.is_available() and asked == []
        assert os.environ["TPU_SKIP_MDS_QUERY"] == "1"  # That keeps libtpu away too.
        """,
        TPU_SKIP_MDS_QUERY=None,
        TPU_ACCELERATOR_TYPE=None,
        PJRT_DEVICE=None,
    )


@pytest.mark.parametrize(
    ("name", "version", "message"),
    [("jax", "0.9.2", "needs jax 0.10 to 0.11 and found 0.9.2"), ("torch", "2.10.0", "needs torch 2.11 to 2.14")],
)
def test_other_versions_are_named_with_both_ways_out(monkeypatch, name, version, message):
    import sparkgap
    from sparkgap.engines.jax import loader

    monkeypatch.setattr(loader, "objection", loader.objection.__wrapped__)
    monkeypatch.setattr(
        *(("torch.__version__", version) if name == "torch" else (loader.metadata, "version", lambda _: version))
    )
    with pytest.raises(ImportError, match=f"{message}.*`jax` extra.*`xla` extra"):
        sparkgap.SingleDeviceXLAStrategy()
