"""Changes in place, seen through each alias and by autograd, wherever a step is cut."""

import random

import pytest
import torch
from harness import Net, matches_cpu
from torch.nn import functional as F

pytestmark = pytest.mark.xla

CUTS = {
    "none": "pass",
    "branch": "if x.sum() > 1e9: return None",
    "host": "torch.linalg.eigvalsh(x.T @ x)",
}
"""At a branch, Dynamo cuts the step. An operator for the host cuts a graph that was captured whole."""


class Changing(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("held", torch.ones(4))
        self.norm = torch.nn.BatchNorm1d(2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch, batch_idx):
        scores = self.net(batch[0])
        result = self.work(batch[0], scores[0] * 1, batch_idx)
        self.seen.append(result.detach().clone())
        return F.cross_entropy(scores, batch[1]) + result.sin().sum()


def check(lines, cut="none", **names):
    """The last line is the result. The function's globals bear the name of a module that is not theirs."""
    *statements, result = [CUTS[cut] if line == "CUT" else line for line in lines]
    scope = {"__name__": "random", "torch": torch, "F": F, **names}
    exec("\n    ".join(["def work(self, x, a, index):", *statements, f"return {result}"]), scope)
    return matches_cpu(type("Model", (Changing,), {"work": scope["work"]}), max_steps=3)


ZEROS = "out = torch.zeros(4, device=x.device)"
CASES = {
    "a buffer": ["held = self.held.add_(1)", "CUT", "held.mul_(0.5)", "self.held * a"],
    "a buffer's view": ["view = self.held[:2]", "view += 1", "CUT", "view *= 0.5", "self.held * a"],
    "after a number that changes": ["b = a", "b += index * 0.1", "CUT", "b *= 2", "a"],
    "a view by an index from the host": ["b = x.clone()", "view = b[torch.tensor(1)]", "CUT", "view *= 2", "b"],
    "items of a view by a tensor": ["view = a[None][(x[0, 0] * 0).long()]", "view[0] = 1", "CUT", "a"],
    "a result that is filled in": [ZEROS, "CUT", "out[1:3] = a[:2]", "CUT", "out"],
    "a sum": [ZEROS, "CUT", "out += a", "out"],
    "a detached tensor": ["b = (a * 2).detach()", "b += a", "CUT", "b"],
    "a hook that reads later": ["k = [1]", "a.register_hook(lambda grad: grad * k[0])", "CUT", "k[0] = 5", "a"],
    "two hooks": ["a.register_hook(lambda g: g * 5)", "a.register_hook(lambda g: self.seen.append(g))", "CUT", "a"],
    "idle dropout": ["b = F.dropout(a, 0.5, training=False)", "c = F.dropout(b, 0.0)", "CUT", "c += 1", "a"],
}


@pytest.mark.parametrize("cut", ["branch", "host"])
@pytest.mark.parametrize("name", CASES)
def test_a_change_reaches_across_a_cut(name, cut):
    assert check(CASES[name], cut).steps == (0, 3)


def test_items_that_are_written_through_a_view_by_a_tensor_reach_its_base():
    check(CASES["items of a view by a tensor"])


@pytest.mark.parametrize("block", ["torch.autocast(x.device.type, torch.bfloat16)", "torch.inference_mode()"])
def test_a_mode_ends_with_its_block_although_that_needs_the_host(block):
    assert check([f"with {block}: torch.linalg.eigvalsh(x[0].diag())", "a[None] @ a[:, None]"]).steps == (0, 3)


@pytest.mark.parametrize("block", ["torch.autocast(x.device.type, torch.bfloat16)", "torch.inference_mode()"])
def test_a_mode_that_has_ended_stays_so_when_a_later_line_needs_the_host(block):
    check([f"with {block}: x @ x.T", "CUT", "a[None] @ a[:, None]"], "host")


def test_a_transform_may_need_the_host():
    check(["a * torch.func.vmap(lambda row: torch.linalg.eigvalsh(row.diag()))(x[:, :4])"])


def test_a_division_in_place_is_replayed_whole():
    assert check(["a /= 2", "a /= index + 0.5", "a"]).steps == (3, 0)


WEIGHT = "weight = self.net[2].weight"


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("use", ["self.net(x)[0]", "weight[:, 0] * a", "(weight * x[0, 0]).sum(1)", "weight * weight"])
def test_a_weight_may_get_other_data_between_its_uses(use, cut):
    other = "weight = self.norm.weight" if use == "weight * weight" else WEIGHT
    check([other, f"b = {use}", "CUT", "weight.data = weight.data * 0.5", f"b + {use}"], cut)


def test_a_mask_on_a_weights_data_is_replayed_whole():
    assert check([WEIGHT, "weight.data *= weight > index * 0.02", "self.net(x)[0]"]).steps == (3, 0)


def test_a_weight_gets_its_earlier_data_back():
    check([WEIGHT, "kept = weight.data", "weight.data = kept.sign()", "b = self.net(x)[0]", "weight.data = kept", "b"])


ALIASES = (
    "{0}",
    "{0}.view(4)",
    "{0}.contiguous()",
    "{0}[None][0]",
    "{0}.float()",
    "{0} * 0.5",
    "{0}.add_(index * 0.1)",
)
CHANGES = ("{0} += {1} * 0.5", "{0}[1:3] = {1}[:2] * 1", "{0}.mul_(0.5)", "{0}[{1} > 0] = 0.1", "{0}.data.add_(index)")


@pytest.mark.parametrize("seed", range(6))
def test_any_sequence_of_aliases_and_changes(seed):
    generator, names, lines = random.Random(seed), ["a", "out"], [ZEROS]
    for turn in range(4):
        lines.append(f"v{turn} = {generator.choice(ALIASES).format(generator.choice(names))}")
        names.append(f"v{turn}")
        lines += generator.sample(["CUT", generator.choice(CHANGES).format(*generator.sample(names, 2))], 2)
    check([*lines, f"torch.stack([{', '.join(names)}])"], ["branch", "host"][seed % 2])
