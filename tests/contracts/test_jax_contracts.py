"""The private names of JAX, and those of torch that add a device, which the JAX engine uses."""

import copy
import math
import pickle

import pytest
import torch

from sparkgap.core import torch_device

pytestmark = [pytest.mark.xla, pytest.mark.engine("jax")]


def test_jax_says_whether_it_has_started_and_what_is_attached(runtime):
    import jax

    from sparkgap.engines.jax import private

    assert private.has_started() and private.tpu_chips() == (0, 1) and private.coordinator() is None
    assert isinstance(private.has_nvidia_gpu(), bool)
    assert private.fingerprint(jax.devices()) == private.fingerprint(jax.devices()) != 0


def test_a_pod_is_found_by_the_name_that_initialize_takes(monkeypatch):
    from jax._src.clusters import ClusterEnv, cloud_tpu_cluster

    from sparkgap.engines.jax import private

    asked = []
    monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", lambda key: asked.append(key) or ("", 200))
    assert private.pod() is None and not asked
    monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", True)
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "a,b,c")
    name, count = private.pod()
    assert count == 3 and name in [each.name for each in ClusterEnv._cluster_types]


def test_a_storage_keeps_its_value_as_long_as_a_view_lives(runtime):
    view = (torch.arange(4.0).to(runtime.device) * 2)[2:]
    assert view.untyped_storage() is view.detach().untyped_storage()
    assert view.tolist() == [4, 6]


@pytest.mark.parametrize("can_swap", [True, False])
@pytest.mark.parametrize(
    ("shape", "stride"), [((), ()), ((2, 3), (3, 1)), ((2, 3), (1, 2)), ((3, 0), (1, 1)), ((1, 4), (1, 1))]
)
def test_a_tensor_without_data_has_its_layout_and_an_address_of_its_own(runtime, monkeypatch, can_swap, shape, stride):
    if not can_swap:
        monkeypatch.setattr(torch_device, "_swap_memory", None)
    size = 2 * math.prod(shape)
    one, other = (torch_device.tensor_without_data(runtime.device, size, torch.int16, shape, stride) for _ in range(2))
    storage = one.untyped_storage()
    assert (one.device, one.dtype, one.shape, one.stride()) == (runtime.device, torch.int16, shape, stride)
    assert (storage.device, storage.nbytes(), storage.resizable()) == (runtime.device, size, False)
    assert 0 < storage.data_ptr() < other.untyped_storage().data_ptr() - size


@pytest.mark.parametrize("device", ["cpu", "jax"])
def test_raw_access_to_a_storage_is_routed_for_our_device_alone(runtime, device):
    x = torch.arange(3.0).to(device)
    clone, loaded = copy.deepcopy(x), pickle.loads(pickle.dumps(x))
    x.zero_()
    assert (clone.device.type, loaded.device.type) == (device, "cpu")
    assert clone.tolist() == loaded.tolist() == [0, 1, 2] and str(clone).startswith("tensor([0., 1., 2.]")


def test_transformer_layers_take_no_fused_path(runtime):
    layer = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1)
    hidden = torch.tensor([[False, False, True]]).to(runtime.device)
    with torch.no_grad():
        output = layer.eval().to(runtime.device)(torch.ones(1, 3, 4).to(runtime.device), src_key_padding_mask=hidden)
    assert output.cpu().shape == (1, 3, 4) and runtime.new_cpu_operators() == {}
