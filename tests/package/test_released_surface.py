"""All that commit 5f4aa5a made public is still there. Additions pass."""

import json
from itertools import takewhile
from pathlib import Path

import pytest
import surface

RELEASED = json.loads(Path(__file__).with_name("released_surface.json").read_text())


def keeps(subject, old, new):
    if not subject.endswith("()"):
        return set(old) <= set(new)
    # Nothing may come before `*args`, whose values it would take.
    positional = list(takewhile(lambda text: text != "*" and not text.startswith("**"), old))
    if starred := [index for index, text in enumerate(positional) if text.startswith("*")]:
        del positional[starred[0] + 1 :]
    added = [text for text in new if text not in old]
    return (
        new[: len(positional)] == positional
        and [text for text in new if text in old] == old
        and all("=" in text or text.startswith("*") for text in added)
    )


@pytest.fixture(scope="module")
def current():
    return surface.describe(pinning=False)


@pytest.mark.xla
@pytest.mark.xdist_group("surface")
@pytest.mark.parametrize("section", [*RELEASED, *surface.TWINS])
def test_nothing_released_is_removed_or_reordered(current, section):
    broken = [
        f"{subject} was {old}, and is {current[section].get(subject, 'gone')}"
        for subject, old in RELEASED[surface.TWINS.get(section, section)].items()
        if subject not in current[section] or not keeps(subject, old, current[section][subject])
    ]
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("changed", "is_kept"),
    [
        (lambda a, b=1, *, c=2, d=3: 0, True),
        (lambda a, b=1, e=0, *, f=0, c=2, d=3, **others: 0, True),
        (lambda a, *, c=2, d=3: 0, False),
        (lambda a, e=0, b=1, *, c=2, d=3: 0, False),
        (lambda a, b=1, *, d=3, c=2: 0, False),
        (lambda a, b=0, *, c=2, d=3: 0, False),
        (lambda a, *, b=1, c=2, d=3: 0, False),
        (lambda a, /, b=1, *, c=2, d=3: 0, False),
        (lambda a, b=1, *, c=2, d=3, e: 0, False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(changed, is_kept):
    assert keeps("f()", ["a", "b=1", "*", "c=2", "d=3"], surface.parameters(changed)) == is_kept
