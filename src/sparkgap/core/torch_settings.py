"""Private settings of torch's compiler that a vendor's library changes when it is imported."""

from importlib import import_module
from typing import Any

_NAMES = {
    "torch._dynamo.config": ("automatic_dynamic_shapes", "specialize_float"),
    "torch._functorch.config": ("view_replay_for_aliased_outputs",),
}
Settings = dict[tuple[str, str], Any]


def current() -> Settings:
    return {(module, name): getattr(import_module(module), name) for module in _NAMES for name in _NAMES[module]}


def defaults() -> Settings:
    return {(module, name): import_module(module)._config[name].default for module, name in current()}


def apply(settings: Settings) -> None:
    for (module, name), value in settings.items():
        setattr(import_module(module), name, value)
