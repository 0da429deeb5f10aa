"""What `register()` does to one of Lightning's distributions."""

from sparkgap.backends import catalogue

from . import accelerator, namespace
from .fabric.choices import CHOICES as FOR_FABRIC
from .private import connectors
from .trainer.choices import CHOICES as FOR_TRAINER


def install() -> None:
    for choices, package, accelerators, strategies in (
        (FOR_TRAINER, namespace.pytorch, *namespace.TRAINER_REGISTRIES),
        (FOR_FABRIC, namespace.fabric, *namespace.FABRIC_REGISTRIES),
    ):
        for name in catalogue.DEVICES:
            accelerator.class_of(name).register_accelerators(accelerators)
        for strategy_class in choices.classes():
            strategy_class.register_strategies(strategies)
        connectors.translate(package.__name__, choices.translate)
