"""Python values and objects that Dynamo alone would get wrong. On either path they are as on the CPU."""

import random
from collections import OrderedDict, defaultdict, deque, namedtuple
from enum import Enum
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import InPieces, Net, loader, matches_cpu

pytestmark = pytest.mark.xla
PATHS = pytest.mark.parametrize("callbacks", [list, lambda: [InPieces()]], ids=["whole", "pieces"])
Pair = namedtuple("Pair", "left right")


class Doubling:
    shared = 0

    @property
    def value(self):
        return self.doubled

    @value.setter
    def value(self, given):
        self.doubled = 2 * given


class Stateful(Net):
    def train_dataloader(self):
        return loader(5)

    def on_train_start(self):
        self.array, self.generator, self.object = np.zeros(2), random.Random(0), Doubling()
        self.order, self.pair = OrderedDict(a=1, b=2, c=3), Pair(1, 2)
        self.pending, self.members = [0], {0, 1, 2}

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.seen.append(self.change(batch_idx % 2))
        return loss

    def on_train_batch_end(self, *_):
        self.seen.append([self.array.tolist(), list(self.order.items()), self.pair, sorted(self.members)])


def array_in_place(self, turn):
    self.array += 1


def elements(self, turn):
    self.array[0], self.array[1] = self.array[1] + 1, self.array[0]


def middle(self, turn):
    return np.median(self.array).shape


def thirds(self, turn):
    return (np.arange(3) / 3).dtype.name


def own_generator(self, turn):
    return self.generator.random(), self.generator.randint(0, 99), self.generator.gauss(0, 1)


def setter(self, turn):
    self.object.value = turn
    return self.object.value


def class_attribute(self, turn):
    Doubling.shared = turn
    return self.object.shared


def most_recent(self, turn):
    self.order.move_to_end("ab"[turn])


def oldest(self, turn):
    key, value = self.order.popitem(last=False)
    self.order[key] = value


def swapped(self, turn):
    self.pair = self.pair._replace(left=self.pair.right, right=self.pair.left)
    return self.pair._asdict()


def remade(self, turn):
    before, self.pair = len(self.pair), type(self.pair)._make(map(abs, (-3, -2)))
    return before


@PATHS
@pytest.mark.parametrize(
    "change",
    [
        *(array_in_place, elements, middle, thirds, own_generator, setter, class_attribute, most_recent, oldest),
        *(swapped, remade),
    ],
)
def test_state_changes_as_in_python(change, callbacks):
    matches_cpu(type("Changing", (Stateful,), {"change": change}), callbacks=callbacks)


def extended_with_its_own(self, turn):
    items, rest = [turn], iter([1, 2])
    self.seen.extend(items)
    self.seen.extend(rest)
    items.append(next(rest, None))
    return items


def extended_with_another(self, turn):
    self.seen.extend(self.pending)
    self.pending[0] += 1


def shrunk(self, turn):
    self.members -= {turn}


@pytest.mark.parametrize("change", [extended_with_its_own, extended_with_another, shrunk])
def test_containers_change_as_in_python(change):
    run = matches_cpu(type("Changing", (Stateful,), {"change": change}))
    assert run.steps == ((0, 5) if change is extended_with_another else (5, 0))


class Stage(str, Enum):
    train = "train"


KEYS = {
    "NumPy's": (2, lambda: np.int64(1) * 2),
    "a path": (Path("a"), lambda: Path("a")),
    "a named tuple": ((1, 2), lambda: Pair(1, 2)),
    "a member": ("train", lambda: Stage.train),
    "a truth value": (1, lambda: True),
}


@pytest.mark.parametrize("name", KEYS)
def test_an_equal_key_is_found(name):
    stored, make = KEYS[name]
    table, key = {stored: "found"}, make()
    model = type("Looking", (Stateful,), {"change": lambda self, turn: [table.get(key), key in {stored}]})
    assert matches_cpu(model, max_steps=1).module.seen[0] == ["found", True]


def test_appending_to_the_lists_of_a_dictionary_compiles_nothing_more():
    class Collecting(Net):
        def on_train_start(self):
            self.seen = [defaultdict(list), {}]

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.seen[0]["loss"].append(loss.detach())
            if "labels" not in self.seen[1]:
                self.seen[1]["labels"] = []
            self.seen[1]["labels"].append(batch[1])
            return loss

        def on_train_batch_end(self, output, batch, batch_idx):
            if batch_idx == 6:
                self.seen[0].clear()
                self.seen[1].clear()

    assert matches_cpu(Collecting).steps == (12, 0)


def test_a_module_may_be_moved_to_where_it_is():
    class Moving(Stateful):
        def change(self, turn):
            self.net.to(self.device).float()

    assert matches_cpu(Moving).steps == (5, 0) or torch.__version__ < "2.12"


@PATHS
def test_texts_and_numpys_scalars_are_pythons(callbacks):
    class Noting(Stateful):
        def on_train_batch_start(self, batch, batch_idx):
            self.rate, self.stage = 0.123 * (batch_idx + 1), batch_idx % 2 + 2

        def training_step(self, batch, batch_idx):
            loss, weight = self.loss(batch), np.exp(-0.5)
            self.log_dict({f"weight {self.stage:02d}": weight})
            self.seen.append([f"{self.rate:.2f}", f"at {self.rate:.2}", f"{self.stage:3}", weight])
            self.seen.append([hasattr(loss, "item"), getattr(loss, "detach", None) is None])
            self.seen.append(round(self.stage * 7, -1))
            return loss * weight

    run = matches_cpu(Noting, callbacks=callbacks)
    assert run.steps == ((0, 5) if callbacks() else (5, 0)) and type(run.module.seen[0][-1]) is np.float64


@PATHS
def test_a_deque_keeps_its_bound(callbacks):
    class Windowed(Net):
        def on_train_start(self):
            self.recent, self.written = deque([torch.ones((), device=self.device)] * 2, 2), deque(maxlen=9)

        def on_train_batch_start(self, batch, batch_idx):
            self.recent = deque(self.recent, 3) if batch_idx == 8 else self.recent

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.recent.append(loss.detach())
            return loss / (sum(self.recent) / len(self.recent))

    class Writing(Windowed):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.written.append(loss.item())
            return loss

        def on_train_end(self):
            self.seen += self.written

    assert matches_cpu(Windowed, callbacks=callbacks).report.traced_steps == 0
    assert matches_cpu(Writing, callbacks=callbacks).steps == ((0, 12) if callbacks() else (12, 0))
