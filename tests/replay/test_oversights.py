"""Changes between two steps for which Dynamo alone has no guard."""

import os
import types
from types import SimpleNamespace

import pytest
import torch
from replay.capturing import Captured
from torch import nn

from sparkgap.replay.capture.dynamo.method import MISS

VARIABLE = "SPARKGAP_TEST_SCALE"


def make_state():
    class Layer(nn.Module):
        scales = (1,)

        def forward(self, x):
            return x

        def scale(self):
            return 1

        @classmethod
        def first(cls):
            return cls.scales[0]

    return SimpleNamespace(
        layer=Layer(), table={}, module=types.ModuleType("m"), function=lambda: 0, act=torch.Tensor.sin
    )


def caught_attribute(state):
    try:
        return state.layer.late
    except AttributeError:
        return 1


def caught_key(state):
    try:
        return state.table["late"]
    except KeyError:
        return 1


def set_late(name):
    return lambda state: setattr(getattr(state, name), "late", 2)


def set_on_class(name, value):
    return lambda state: setattr(type(state.layer), name, value)


CASES = {
    "a caught AttributeError": (caught_attribute, set_late("layer")),
    "a caught KeyError": (caught_key, lambda state: state.table.update(late=2)),
    "a tuple as a key": (lambda state: state.table.get((1, 2), 1), lambda state: state.table.update({(1, 2): 2})),
    "__dict__": (lambda state: 1 + ("late" in state.layer.__dict__), set_late("layer")),
    "a module's attribute": (lambda state: getattr(state.module, "late", 1), set_late("module")),
    "a function's attribute": (lambda state: 1 + hasattr(state.function, "late"), set_late("function")),
    "a method": (lambda state: state.layer.scale(), set_on_class("scale", lambda self: 2)),
    "forward": (lambda state: state.layer(1), set_on_class("forward", lambda self, x: 2)),
    "a class's constant": (lambda state: state.layer.first(), set_on_class("scales", (2,))),
    "os.getenv": (lambda state: int(os.getenv(VARIABLE, "1")), lambda state: os.environ.update({VARIABLE: "2"})),
    "os.environ": (lambda state: 1 + (VARIABLE in os.environ), lambda state: os.environ.update({VARIABLE: "2"})),
}
if torch.__version__ >= "2.12":  # Earlier versions cannot call one that an attribute holds.
    CASES["a tensor's method"] = (lambda s: s.act(torch.zeros(())) + 1, lambda s: setattr(s, "act", torch.Tensor.cos))


@pytest.mark.contract
@pytest.mark.parametrize("name", CASES)
def test_a_change_between_steps_is_noticed(name, monkeypatch):
    (read, change), state, x = CASES[name], make_state(), torch.ones(())
    monkeypatch.setenv(VARIABLE, "")  # So that it is restored.
    monkeypatch.delenv(VARIABLE)
    step = Captured(lambda x, state: x * read(state))
    assert step(x, state) == 1
    assert step.method.run(step, "function", (x, state), {}) == 1
    change(state)
    assert step.method.run(step, "function", (x, state), {}) is MISS
    assert step(x, state) == 2


@pytest.mark.contract
def test_a_function_reads_its_own_globals_whatever_their_name():
    """As in a script under cProfile, or a file that is loaded by its path."""
    scope, x = {"__name__": __name__, "VARIABLE": 2}, torch.ones(())
    exec("def scale(x): return x * len(str(VARIABLE))", scope)
    step = Captured(scope["scale"])
    assert step(x) == 1
    scope["VARIABLE"] = 20
    assert step(x) == 2
