import random

import pytest

from sparkgap.plugins.devices import parse_devices


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        *((value, 1) for value in (1, "1", " 1 ")),
        *((value, 4) for value in (4, "4", -1, "-1", "auto", " auto ")),
        *((value, [2]) for value in ([2], (2,), "2,", " 2 , ")),
        ("0,", [0]),
    ],
)
def test_accepted(devices, expected):
    assert parse_devices(devices, 4, "XLA") == expected


@pytest.mark.parametrize(
    "devices", [0, 2, 5, -2, True, 1.0, None, [], [4], [-1], [0, 1], ["2"], [True], "", ",", "0,1", "4,", "-1,", "all"]
)
def test_refused_with_the_value_and_the_choices(devices):
    with pytest.raises(ValueError) as error:
        parse_devices(devices, 4, "XLA")
    assert str(error.value) == (
        f'devices={devices!r} cannot be used: this host has 4 XLA devices. Pass 1, 4, -1, "auto", '
        "or one index from [0] to [3]."
    )


def test_any_text_gives_devices_that_exist_or_a_value_error():
    rng, accepted = random.Random(0), 0
    for _ in range(5000):
        available, text = rng.randrange(33), "".join(rng.choices("0123 ,-[]²", k=rng.randrange(5)))
        try:
            parsed = parse_devices(text, available, "XLA")
        except ValueError as error:
            assert f"devices={text!r} cannot be used" in str(error)
        else:
            accepted += 1
            assert parsed in (1, available, *([index] for index in range(available)))
            assert parse_devices(parsed, available, "XLA") == parsed
    assert accepted > 100
