"""The notebook for Colab and Kaggle, with the wheel that it asks for."""

import re
import sys
from pathlib import Path

import pytest
from harness import python

pytestmark = [pytest.mark.xla, pytest.mark.engine("jax")]
ROOT = Path(__file__).parents[2]


def test_the_notebook_installs_the_wheel_and_learns_the_digits(tmp_path, monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    python("-m", "hatchling", "build", "--target", "wheel", "--directory", str(tmp_path), cwd=ROOT)
    # The wheel goes to a folder of its own, which comes before the checkout. All that it needs is installed.
    (site := tmp_path / "site").mkdir()
    for name, value in {"PIP_TARGET": site, "PYTHONPATH": site, "PIP_NO_DEPS": 1, "PIP_NO_INDEX": 1}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setenv("CPU_NUM_DEVICES", "2")
    notebook = nbformat.read(ROOT / "examples" / "quickstart.ipynb", as_version=4)
    notebook.cells.append(
        nbformat.v4.new_code_cell("print(sparkgap.__file__, trainer.strategy.report().replayed_steps)")
    )
    NotebookClient(notebook, timeout=600).execute()
    accuracy, origin = ("".join(each.get("text", "") for each in cell.outputs) for cell in notebook.cells[-2:])
    assert float(re.search(r"Accuracy: ([\d.]+)%", accuracy)[1]) > 93
    assert origin.split() == [str(site / "sparkgap" / "__init__.py"), "192"]
