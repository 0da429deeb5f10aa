"""The strategies from which one is chosen for the Trainer."""

from ..choices import Choices
from ..namespace import Strategy
from . import eager, xla

CHOICES = Choices(xla, eager)


def auto_strategy() -> Strategy | str:
    """The strategy for the chips that are attached, or `"auto"`, which leaves the choice to the Trainer."""
    return CHOICES.for_attached_chip()
