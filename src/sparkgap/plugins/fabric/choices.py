"""The strategies from which one is chosen for Fabric."""

from ..choices import Choices
from ..namespace import FabricStrategy
from . import eager, xla

CHOICES = Choices(xla, eager)


def auto_strategy() -> FabricStrategy | str:
    """The strategy for the chips that are attached, or `"auto"`, which leaves the choice to Fabric."""
    return CHOICES.for_attached_chip()
