"""The variables that tell libtpu which chips and hosts to use, whichever library loads it."""

import os

_VISIBLE = "TPU_VISIBLE_CHIPS"
_SHAPES = {1: "1,1,1", 4: "2,2,1"}
"""A host of a pod has four chips. One with eight is a whole slice, and has no others to wait for."""


def visible_chips(attached: int) -> list[str]:
    """The numbers of the chips that this process may use."""
    listed = _listed()
    if not all(map(str.isdecimal, listed)) or len(set(listed)) < len(listed):
        raise RuntimeError(f"{_VISIBLE}={os.environ[_VISIBLE]!r} is not valid. List distinct chips, such as '0,1'.")
    return listed[:attached] or list(map(str, range(attached)))


def alone(chips: int) -> dict[str, str]:
    """The variables with which libtpu starts on so many of this host's chips, and waits for no other host."""
    if chips not in _SHAPES:
        return {}
    return {
        _VISIBLE: ",".join(_listed()[:chips] or map(str, range(chips))),
        "TPU_CHIPS_PER_PROCESS_BOUNDS": _SHAPES[chips],
        "TPU_PROCESS_BOUNDS": "1,1,1",
    }


def drop_kaggles_presets() -> None:
    """They describe a launch that is not ours, and make libtpu fail as it starts."""
    if os.environ.get("TPU_PROCESS_ADDRESSES") == "local":
        del os.environ["TPU_PROCESS_ADDRESSES"]
        os.environ.pop("CLOUD_TPU_TASK_ID", None)


def _listed() -> list[str]:
    return os.environ.get(_VISIBLE, "").replace(",", " ").split()
