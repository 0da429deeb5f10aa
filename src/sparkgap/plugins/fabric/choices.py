"""The strategies from which one is chosen for Fabric."""

from ..choices import Choices
from ..namespace import FabricStrategy
from .eager import HPUDDPStrategy, SingleHPUStrategy, SingleTorchTPUStrategy, TorchTPUDDPStrategy
from .xla import SingleDeviceXLAStrategy, XLAStrategy

CHOICES = Choices(
    (SingleDeviceXLAStrategy, XLAStrategy),
    (SingleHPUStrategy, HPUDDPStrategy),
    (SingleTorchTPUStrategy, TorchTPUDDPStrategy),
)


def auto_strategy() -> FabricStrategy | str:
    """The strategy for the chips that are attached, or `"auto"`, which leaves the choice to Fabric."""
    return CHOICES.for_attached_chip()
