"""Choose a strategy for the `accelerator=`, `strategy=` and `devices=` of a Trainer or Fabric."""

from collections.abc import Callable
from typing import Any

from . import lightning_private
from .accelerator import ACCELERATORS, DeviceAccelerator, attached_chip, named
from .strategy import DeviceStrategy

_Class = type[DeviceStrategy]


class Choices:
    """The strategies of one front end, as a pair for each family of devices: for one device, and for several."""

    def __init__(self, *pairs: tuple[_Class, _Class]) -> None:
        self._pairs = pairs
        self.classes = [strategy_class for pair in pairs for strategy_class in pair]

    def single(self, accelerator: DeviceAccelerator, **options: Any) -> Any:
        return _make(self._pair(accelerator)[0], accelerator, options)

    def for_attached_chip(self) -> Any:
        chip = attached_chip()
        return self._for_devices(named(chip), "auto", 1) if chip else "auto"

    def translate(
        self, meaning_of_auto: Callable[[], str], strategy: Any, accelerator: Any, devices: Any, nodes: Any
    ) -> tuple[Any, Any]:
        """Return the strategy and the accelerator that Lightning should go on with."""
        chip = attached_chip()  # Where there is none, this also keeps Lightning's own probe off the metadata host.
        name = strategy.lower() if isinstance(strategy, str) else ""
        if accelerator == "auto" and not lightning_private.has_accelerator(strategy):
            accelerator = meaning_of_auto()
            if accelerator == "auto":
                accelerator = self._accelerator_for(name, chip)
        if isinstance(accelerator, str) and accelerator in ACCELERATORS:
            accelerator = named(accelerator)
        if not isinstance(accelerator, DeviceAccelerator):
            return strategy, accelerator
        accelerator.backend.require()
        pair = self._pair(accelerator)
        if isinstance(strategy, pair):
            strategy.accelerator = accelerator
            return strategy, "auto"
        if name == "auto":
            return self._for_devices(accelerator, devices, nodes), "auto"
        for strategy_class in pair:
            if name in strategy_class.names():
                return _make(strategy_class, accelerator, strategy_class.names()[name]), "auto"
        names = " or ".join(repr(strategy_class.strategy_name) for strategy_class in pair)
        raise ValueError(
            f"strategy={strategy!r} cannot drive sparkgap's {accelerator.name()!r} accelerator. "
            f"Pass strategy={names}, or leave the strategy out."
        )

    def _accelerator_for(self, name: str, chip: str | None) -> str:
        if chip and (name == "auto" or any(name in cls.names() for cls in self._pair(named(chip)))):
            return chip
        # A name such as "ddp" is Lightning's unless a chip is attached.
        ours = (cls for cls in self.classes if name in cls.names() and not name.startswith("ddp"))
        return next((cls.accelerator_class.name() for cls in ours), "auto")

    def _pair(self, accelerator: DeviceAccelerator) -> tuple[_Class, _Class]:
        return next(pair for pair in self._pairs if isinstance(accelerator, pair[0].accelerator_class))

    def _for_devices(self, accelerator: DeviceAccelerator, devices: Any, nodes: Any) -> Any:
        one, several = self._pair(accelerator)
        count = len(accelerator.get_parallel_devices(devices))
        if several.starts_processes and devices == "auto" and lightning_private.is_interactive():
            count = 1  # A notebook cannot be started again for each rank.
        return _make(several if count > 1 or nodes != 1 else one, accelerator, {})


def _make(strategy_class: Any, accelerator: DeviceAccelerator, options: dict[str, Any]) -> Any:
    return strategy_class(accelerator=accelerator, **options)
