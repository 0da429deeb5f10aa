"""Choose a strategy for the `accelerator=`, `strategy=` and `devices=` of a Trainer or Fabric."""

from types import ModuleType
from typing import Any

from sparkgap.backends import catalogue

from .accelerator import DeviceAccelerator, class_of, named
from .private import launchers
from .private.connectors import Flags
from .strategy import DeviceStrategy

_Class = type[DeviceStrategy]


class Choices:
    """The strategies of one front end, by family of devices: for one device, for several, and then any others."""

    def __init__(self, *modules: ModuleType) -> None:
        """The modules declare strategies. The last one's first two are the pattern for a device that has none."""
        self._module = modules[-1]
        declared = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
        self._classes: list[Any] = [cls for cls in declared if "_topology_class" in vars(cls)]
        self._patterns = [cls for cls in self._classes if cls.__module__ == self._module.__name__][:2]

    def classes(self) -> list[_Class]:
        return list(dict.fromkeys(cls for name in catalogue.DEVICES for cls in self._family(class_of(name))))

    def single(self, accelerator: DeviceAccelerator, **options: Any) -> Any:
        return self._family(type(accelerator))[0](accelerator=accelerator, **options)

    def for_several(self, accelerator_class: type[DeviceAccelerator]) -> tuple[Any, ...]:
        return self._family(accelerator_class)[1:]

    def for_attached_chip(self) -> Any:
        chip = catalogue.attached_chip()
        return self._for_devices(named(chip), "auto", 1) if chip else "auto"

    def translate(self, flags: Flags) -> None:
        """Put a strategy, which holds its accelerator, in the place of flags that name one of our devices."""
        chip = catalogue.attached_chip()  # Where there is none, this keeps Lightning's own probe off the metadata host.
        strategy, accelerator = flags["strategy"], flags["accelerator"]
        name = strategy.lower() if isinstance(strategy, str) else ""
        if accelerator == "auto" and getattr(strategy, "accelerator", None) is None:
            accelerator = catalogue.meaning_of_auto
            flags["accelerator"] = accelerator = (
                self._accelerator_for(name, chip) if accelerator == "auto" else accelerator
            )
        if isinstance(accelerator, str) and accelerator in (*catalogue.DEVICES, *catalogue.ALIASES):
            accelerator = named(catalogue.ALIASES.get(accelerator, accelerator))
        if not isinstance(accelerator, DeviceAccelerator):
            return
        accelerator.backend.require()
        family = self._family(type(accelerator))
        by_name = {alias: (cls, options) for cls in family for alias, options in cls.names().items()}
        if name == "auto":
            flags.update(
                strategy=self._for_devices(accelerator, flags["devices"], flags["num_nodes"]), accelerator="auto"
            )
        elif name in by_name:
            flags.update(strategy=by_name[name][0](accelerator=accelerator, **by_name[name][1]), accelerator="auto")
        elif not isinstance(strategy, family):
            raise ValueError(
                f"strategy={strategy!r} cannot drive sparkgap's {accelerator.name()!r} accelerator. "
                f"Pass strategy={' or '.join(repr(cls.strategy_name) for cls in family)}, or leave the strategy out."
            )

    def _accelerator_for(self, name: str, chip: str | None) -> str:
        if chip and (name == "auto" or any(name in cls.names() for cls in self._family(class_of(chip)))):
            return chip
        # A name such as "ddp" is Lightning's unless a chip is attached.
        ours = (cls for cls in self.classes() if name in cls.names() and not name.startswith("ddp"))
        return next((cls.accelerator_class.name() for cls in ours), "auto")

    def _family(self, accelerator_class: type[DeviceAccelerator]) -> tuple[Any, ...]:
        if not any(issubclass(accelerator_class, cls.accelerator_class) for cls in self._classes):
            name = accelerator_class.name()
            self._classes += map(self._derived, self._patterns, (f"single_{name}", f"{name}_ddp"), [class_of(name)] * 2)
        return tuple(cls for cls in self._classes if issubclass(accelerator_class, cls.accelerator_class))

    def _derived(self, pattern: Any, name: str, accelerator_class: type[DeviceAccelerator]) -> type:
        shared = {
            key: getattr(pattern, key) for key in ("__module__", "__init__", "_topology_class", "starts_processes")
        }
        own = {"strategy_name": name, "accelerator_class": accelerator_class}
        cls = type(pattern)(f"{name.title().replace('_', '')}Strategy", pattern.__bases__, {**shared, **own})
        setattr(self._module, cls.__name__, cls)  # Pickle looks for it there.
        return cls

    def _for_devices(self, accelerator: DeviceAccelerator, devices: Any, nodes: Any) -> Any:
        one, several, *_ = self._family(type(accelerator))
        count = len(accelerator.get_parallel_devices(devices))
        if several.starts_processes and devices == "auto" and launchers.is_interactive():
            count = 1  # A notebook cannot be started again for each rank.
        return (several if count > 1 or nodes != 1 else one)(accelerator=accelerator)
