"""What `register()` does to one of Lightning's distributions."""

from collections.abc import Callable
from functools import partial

from . import lightning_private, namespace
from .accelerator import ACCELERATORS
from .fabric.choices import CHOICES as FOR_FABRIC
from .trainer.choices import CHOICES as FOR_TRAINER


def install(meaning_of_auto: Callable[[], str]) -> None:
    for choices, connector, accelerators, strategies in (
        (FOR_TRAINER, lightning_private.TrainerConnector, *namespace.TRAINER_REGISTRIES),
        (FOR_FABRIC, lightning_private.FabricConnector, *namespace.FABRIC_REGISTRIES),
    ):
        for accelerator_class in ACCELERATORS.values():
            accelerator_class.register_accelerators(accelerators)
        for strategy_class in choices.classes:
            strategy_class.register_strategies(strategies)
        lightning_private.translate_choices(connector, partial(choices.translate, meaning_of_auto))
