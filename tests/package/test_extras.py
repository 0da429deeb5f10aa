"""What each extra installs."""

import sys
from pathlib import Path

from packaging.requirements import Requirement

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def brought_by(extra):
    for requirement in map(Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"][extra]):
        if requirement.name == "sparkgap":
            for inner in requirement.extras:
                yield from brought_by(inner)
        else:
            yield requirement


def test_the_tpu_extra_accepts_any_patch_of_its_libtpu():
    for extra in ("tpu", "preflight"):
        (libtpu,) = (requirement for requirement in brought_by(extra) if requirement.name == "libtpu")
        assert list(libtpu.specifier.filter(["0.0.20", "0.0.21", "0.0.21.1", "0.0.22"])) == ["0.0.21", "0.0.21.1"]


def test_the_dev_extra_brings_no_libtpu():
    names = {name for requirement in brought_by("dev") for name in (requirement.name, *requirement.extras)}
    assert {"torch_xla", "jax"} <= names
    assert not {"libtpu", "tpu"} & names  # jax and torch_xla each have a `tpu` extra that brings it.
