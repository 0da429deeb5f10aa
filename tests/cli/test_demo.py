import re
import sys

import pytest
from harness import python

from sparkgap.cli import main


@pytest.mark.xla
def test_demo_learns_the_digits_with_no_device_chosen(engine, tmp_path):
    output = python("-m", "sparkgap", "demo", PJRT_DEVICE=None, XLA_FLAGS=None).stdout
    assert float(re.search(r"Accuracy +([\d.]+)% on 360 held-out digits", output)[1]) >= 97
    assert re.search(rf"Device +{engine.device_type}:0 \(XLA's CPU backend\)", output)
    assert re.search(r"With replay +[\d.]+ ms per step.*\nWithout replay +[\d.]+ ms per step", output)
    assert re.search(r"Epoch 11.* 22/22", output)
    assert list(tmp_path.iterdir()) == []


def test_demo_names_its_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    assert main(["demo"]) == 2
    assert "`demo` extra" in capsys.readouterr().err
