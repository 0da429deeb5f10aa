import random
from collections import OrderedDict, UserDict, UserList, defaultdict, deque, namedtuple
from dataclasses import dataclass
from types import MappingProxyType

import pytest
import torch

from sparkgap.core import trees

Pair = namedtuple("Pair", "a b")


@dataclass(frozen=True)
class Frozen:
    a: object
    b: object


class Tagged(dict):
    def __init__(self, tag, **items):
        super().__init__(items)
        self.tag = tag


class Row(list):
    def __init__(self, a, b):
        super().__init__([a, b])


def mapping(kind):
    return lambda a, b: kind({"a": a, "b": b})


def sequence(kind):
    return lambda a, b: kind([a, b])


CONTAINERS = [
    *map(mapping, (dict, OrderedDict, UserDict, MappingProxyType, lambda items: defaultdict(int, items))),
    *map(sequence, (list, tuple, deque, UserList)),
    *(Pair, Frozen, Row, lambda a, b: Tagged("kept", a=a, b=b)),
]


def tree(seed, leaf):
    rng, numbers = random.Random(seed), iter(range(1000))

    def grow(depth):
        if depth == 0 or rng.random() < 0.2:
            return rng.choice([leaf, leaf, str])(next(numbers))
        return rng.choice(CONTAINERS)(grow(depth - 1), grow(depth - 1))

    return grow(4)


@pytest.mark.parametrize("seed", range(30))
def test_a_mapped_tree_is_the_tree_of_mapped_leaves_and_the_original_stays(seed):
    original = tree(seed, torch.tensor)
    assert repr(trees.map_tensors(original, lambda tensor: -tensor.item())) == repr(tree(seed, lambda n: -n))
    assert repr(original) == repr(tree(seed, torch.tensor))


@pytest.mark.parametrize("seed", range(30))
def test_a_path_reaches_its_leaf(seed):
    root = tree(seed, torch.tensor)
    named = trees.named_leaves(root)
    assert [int(leaf) for _, leaf in named] == list(map(int, trees.leaves(root))) == list(range(len(named)))
    assert all(eval(f"root{path}", {"root": root}) is leaf for path, leaf in named)


def test_attributes_of_a_subclass_stay():
    assert trees.map_tensors(Tagged("kept", a=torch.ones(())), torch.neg).tag == "kept"
