"""A step's own rules for its gradients: an `autograd.Function`, or a checkpointed region."""

import numpy as np
import pytest
import torch
from replay.test_aliases import CUTS, check
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.xla


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        context.mark_dirty(tensor)
        return tensor.mul_(2)

    @staticmethod
    def backward(context, grad):
        return grad * 7


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, weight):
        context.weight = weight
        return tensor.view_as(tensor)

    @staticmethod
    def backward(context, grad):
        return grad.neg() * context.weight, None


class Split(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        context.set_materialize_grads(False)
        return tensor * 1, tensor * 2

    @staticmethod
    def backward(context, first, second):
        return first * (5 if second is None else 1)


class Squashed(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        result = tensor.tanh()
        context.save_for_backward(tensor, result)
        return result

    @staticmethod
    def backward(context, grad):
        tensor, result = context.saved_tensors
        return grad * result * tensor.cos()


class Nested(Squashed):
    @staticmethod
    def backward(context, grad):
        return Squashed.apply(grad * context.saved_tensors[0])


class Partly(Squashed):
    @staticmethod
    def backward(context, grad):
        with torch.no_grad():
            slope = context.saved_tensors[0].cos()
        return grad * slope


FUNCTIONS = {
    "in place": ["Doubled.apply(a)", "a"],
    "a weight from NumPy": ["Reversed.apply(a, 2 / (1 + np.exp(-index)) - 1)"],
    "an unused result": ["Split.apply(a)[0]"],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_autograd_function_gives_the_cpus_gradient(name):
    check(FUNCTIONS[name], np=np, Doubled=Doubled, Reversed=Reversed, Split=Split)


def test_a_checkpointed_region_that_needs_the_host_leaves_no_hooks_behind():
    check(["checkpoint(lambda b: b[x[0, :4] > 0].sum(), a, use_reentrant=False)"], checkpoint=checkpoint)
    assert torch.func.grad(torch.sin)(torch.zeros(())) == 1  # It refuses to run under hooks for saved tensors.


TWICE = {
    **{each.__name__: each for each in (Squashed, Nested, Partly)},
    "checkpoint": type("Region", (), {"apply": lambda tensor: checkpoint(torch.sin, tensor, use_reentrant=False)}),
}


@pytest.mark.parametrize("name", TWICE)
def test_a_second_derivative_is_the_cpus(name):
    lines = ["b = Rule.apply(a)", "torch.autograd.grad((b * b).sum(), a, create_graph=True)[0]"]
    assert check(lines, Rule=TWICE[name]).steps == (0, 3)


@pytest.mark.parametrize("cut", CUTS)
def test_a_checkpointed_batch_norm_keeps_the_cpus_statistics(cut):
    lines = ["b = checkpoint(self.norm, a.view(2, 2) * x[:2, :2], use_reentrant=False)", "CUT", "b"]
    assert check(lines, cut, checkpoint=checkpoint).module.norm.num_batches_tracked == 6
