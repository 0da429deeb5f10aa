"""torchvision has no build for the torch that `make test` uses. `make test-torchvision` collects this file."""

import copy

import pytest
import torch
import torchvision
from harness import assert_same
from torch.nn import functional as F

pytestmark = [pytest.mark.xla, pytest.mark.engine("jax")]
CLASSIFIERS = """
    alexnet convnext_tiny densenet121 efficientnet_b0 googlenet inception_v3 maxvit_t mnasnet0_5 mobilenet_v2
    mobilenet_v3_small regnet_y_400mf resnet18 shufflenet_v2_x0_5 squeezenet1_1 swin_t swin_v2_t vgg11_bn vit_b_32
""".split()  # noqa: SIM905


def test_each_family_is_listed():
    def families(names):
        return {torchvision.models.get_model_builder(name).__module__ for name in names}

    assert families(CLASSIFIERS) == families(torchvision.models.list_models(torchvision.models))


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_has_the_cpus_logits_and_trains_without_the_host(runtime, name):
    size = 299 if name == "inception_v3" else 224 if "vit" in name else 64
    model, images = torchvision.models.get_model(name, num_classes=4).eval(), torch.randn(2, 3, size, size)
    moved = copy.deepcopy(model).to(runtime.device)
    with torch.no_grad():
        expected = model(images)
        assert_same(moved(images.to(runtime.device)), expected, 1e-4 * max(1, expected.abs().max().item()))
    outputs = moved.train()(images.to(runtime.device))
    labels = torch.tensor([1, 3]).to(runtime.device)
    sum(F.cross_entropy(each, labels) for each in (outputs if isinstance(outputs, tuple) else [outputs])).backward()
    assert all(parameter.grad is not None for parameter in moved.parameters())
    assert runtime.new_cpu_operators() == {}
