"""Cloud TPU's names for slices, and the published figures of their chips."""

import math
from typing import NamedTuple


class Chip(NamedTuple):
    name: str
    flops: float
    """The peak per second, in bfloat16."""
    bandwidth: float
    """Of its memory, in bytes per second."""
    cores: int
    """What one chip counts for in a slice's name."""
    shapes: tuple[str, ...]


_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_CUBIC = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8", "8x8x16", "8x16x16")
_CHIPS = (
    Chip("v4", 275e12, 1200e9, 2, _CUBIC),
    Chip("v5e", 197e12, 819e9, 1, _FLAT),
    Chip("v5p", 459e12, 2765e9, 2, _CUBIC),
    Chip("v6e", 918e12, 1640e9, 1, _FLAT),
)


class Slice(NamedTuple):
    chip: Chip
    shape: str

    @property
    def chips(self) -> int:
        return math.prod(map(int, self.shape.split("x")))

    @property
    def hosts(self) -> int:
        return 1 if self.chips <= 8 // self.chip.cores else self.chips // 4

    @property
    def name(self) -> str:
        return f"{self.chip.name}-{self.chips * self.chip.cores}"


SLICES = {each.name: each for each in (Slice(chip, shape) for chip in _CHIPS for shape in chip.shapes)}


def named(tpu: str) -> Slice:
    name = tpu.strip().lower().replace("v5litepod", "v5e") if isinstance(tpu, str) else None
    if name not in SLICES:
        raise ValueError(
            f"tpu={tpu!r} is not known. Choose from {', '.join(SLICES)}. "
            "v5litepod stands for v5e, and the names of v4 and v5p count cores, two for each chip."
        )
    return SLICES[name]
