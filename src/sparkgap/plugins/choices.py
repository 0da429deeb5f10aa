"""After `register()`: turn the `accelerator=` and `strategy=` of a Trainer or Fabric into our objects."""

from collections.abc import Callable
from functools import partial
from typing import Any

from . import fabric, lightning_private, namespace, trainer
from .accelerator import ACCELERATORS, XLAAccelerator, attached_chip
from .one_device import OneDevice


def install(meaning_of_auto: Callable[[], str]) -> None:
    for strategy_class, connector, accelerators, strategies in (
        (trainer.SingleDeviceXLAStrategy, lightning_private.TrainerConnector, *namespace.TRAINER_REGISTRIES),
        (fabric.SingleDeviceXLAStrategy, lightning_private.FabricConnector, *namespace.FABRIC_REGISTRIES),
    ):
        for accelerator_class in ACCELERATORS.values():
            accelerator_class.register_accelerators(accelerators)
        strategy_class.register_strategies(strategies)
        lightning_private.translate_choices(connector, partial(_choose, strategy_class, meaning_of_auto))


def _choose(
    strategy_class: type[OneDevice], meaning_of_auto: Callable[[], str], strategy: Any, accelerator: Any
) -> tuple[Any, Any]:
    chip = attached_chip()  # Where there is none, this also keeps Lightning's own probe off the metadata host.
    name = strategy.lower() if isinstance(strategy, str) else None
    if accelerator == "auto" and not lightning_private.has_accelerator(strategy):
        accelerator = meaning_of_auto()
        if accelerator == "auto" and name in ("auto", strategy_class.strategy_name):
            accelerator = chip or ("auto" if name == "auto" else XLAAccelerator.name())
    if isinstance(accelerator, str) and accelerator in ACCELERATORS:
        accelerator = ACCELERATORS[accelerator]()
    if not isinstance(accelerator, XLAAccelerator):
        return strategy, accelerator
    accelerator.backend.require()
    if isinstance(strategy, strategy_class):
        strategy.accelerator = accelerator
        return strategy, "auto"
    if name not in ("auto", strategy_class.strategy_name):
        raise ValueError(
            f"strategy={strategy!r} cannot drive sparkgap's {accelerator.name()!r} accelerator. "
            f"Pass strategy={strategy_class.strategy_name!r}, or leave the strategy out."
        )
    return strategy_class(accelerator=accelerator), "auto"
